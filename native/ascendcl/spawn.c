// Starts the card's process.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "channel.h"

enum { CONTROL_SOCKET = 3, SHARED_FILE = 4 };  // the numbers under which it finds them

bool start_server(const char* path, int control_socket, int shared_file) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, control_socket, CONTROL_SOCKET);
  posix_spawn_file_actions_adddup2(&files, shared_file, SHARED_FILE);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);

  // In a group of its own it outlives Ctrl-C, after which the program may still clean up.
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  char program[24];
  snprintf(program, sizeof program, "%ld", (long)getpid());
  char* arguments[] = {(char*)path, program, NULL};
  pid_t script;
  int error = posix_spawn(&script, path, &files, &attributes, arguments, environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  // The script leaves the card running and ends. A program that waits for all its children would
  // otherwise wait for the card.
  if (!error) waitpid(script, NULL, 0);
  return !error;
}
