/* A TensorFlow worker with no Python interpreter, as on a TPU host.
 *
 * Usage: bare_worker PARENT_PID < serialized ServerDef
 * Prints its gRPC target once it is serving, and exits when its parent is gone.
 */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From tensorflow/c/c_api.h, whose own includes move between releases. */
typedef struct TF_Status TF_Status;
typedef struct TF_Server TF_Server;
TF_Status *TF_NewStatus(void);
int TF_GetCode(const TF_Status *status);
const char *TF_Message(const TF_Status *status);
TF_Server *TF_NewServer(const void *server_def, size_t size, TF_Status *status);
void TF_ServerStart(TF_Server *server, TF_Status *status);
const char *TF_ServerTarget(TF_Server *server);

/* TensorFlow listens on every interface whatever host the ServerDef names, and runs any graph
 * that it is sent. Its libraries find this bind() before libc's, which keeps them on 127.0.0.1. */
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

static void exit_on_error(const TF_Status *status) {
  if (TF_GetCode(status) != 0) {
    fprintf(stderr, "%s\n", TF_Message(status));
    _exit(1);
  }
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s PARENT_PID < serialized ServerDef\n", argv[0]);
    return 2;
  }
  char server_def[4096];
  size_t size = fread(server_def, 1, sizeof server_def, stdin);

  TF_Status *status = TF_NewStatus();
  TF_Server *server = TF_NewServer(server_def, size, status);
  exit_on_error(status);
  TF_ServerStart(server, status);
  exit_on_error(status);
  puts(TF_ServerTarget(server));
  fflush(stdout);

  /* PR_SET_PDEATHSIG would fire when the starting thread ends, and a pipe would be held open by
   * the parent's forks. */
  pid_t parent = atoi(argv[1]);
  while (getppid() == parent) usleep(100 * 1000);
  _exit(0); /* A started server has no clean shutdown. */
}
