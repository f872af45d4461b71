/* Linked into test servers. TensorFlow listens on every interface whatever host it is given,
 * and runs any graph that it is sent; this bind() keeps it on 127.0.0.1. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, __CONST_SOCKADDR_ARG requested, socklen_t size) {
  const struct sockaddr *address = requested.__sockaddr__;
  if (address->sa_family == AF_INET) {
    struct sockaddr_in local = *(const struct sockaddr_in *)address;
    local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return syscall(SYS_bind, fd, &local, sizeof local);
  }
  if (address->sa_family == AF_INET6) {
    /* gRPC prefers a dual-stack socket, where 127.0.0.1 is spelled ::ffff:127.0.0.1. */
    struct sockaddr_in6 local = *(const struct sockaddr_in6 *)address;
    local.sin6_addr = (struct in6_addr){.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
    return syscall(SYS_bind, fd, &local, sizeof local);
  }
  return syscall(SYS_bind, fd, address, size);
}
