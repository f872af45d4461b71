/* A TensorFlow worker with no Python interpreter, as on a TPU host.
 *
 * Usage: bare_worker PARENT_PID < serialized ServerDef
 * Prints its gRPC target once it is serving, and exits when its parent is gone.
 */
#include "../consumers/loopback.c"

#include <stdio.h>
#include <stdlib.h>

/* From tensorflow/c/c_api.h, whose own includes move between releases. */
typedef struct TF_Status TF_Status;
typedef struct TF_Server TF_Server;
TF_Status *TF_NewStatus(void);
int TF_GetCode(const TF_Status *status);
const char *TF_Message(const TF_Status *status);
TF_Server *TF_NewServer(const void *server_def, size_t size, TF_Status *status);
void TF_ServerStart(TF_Server *server, TF_Status *status);
const char *TF_ServerTarget(TF_Server *server);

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
