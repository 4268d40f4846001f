// How the library talks to the card's process. ge_emu/compat/server/channel.py is the other end.
//
// Each thread has a socket. It sends a request, and carries out the card's orders until the reply
// comes. Bytes of the program's own memory travel through a file that both processes have open.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

enum { PROTOCOL_VERSION = 1, MOST_WORDS = 20, MOST_NAME_BYTES = 64 };

struct request {
  uint64_t caller;  // the return address
  uint64_t origin;  // if that is in a library, the nearest in the executable; or 0
  uint64_t words[MOST_WORDS];
  char name[MOST_NAME_BYTES];
};

#define CALLER ((uintptr_t)__builtin_return_address(0))
#define REQUEST(function) {.caller = CALLER, .origin = origin_of(CALLER), .name = function}
// An argument travels as its own bytes, at the start of a word.
#define PUT(word, argument) \
  do {                      \
    __auto_type value = (argument); \
    memcpy(&(word), &value, sizeof value); \
  } while (0)

struct reply {
  uint64_t word;  // the function's result
  int error;      // not zero if there is no card to ask
};

// A thread sends this one byte if it wants to make a call while it waits for a reply.
static const char INTERRUPTION = '!';

enum order_kind { REPLY, CALL, PROBE, MEASURE, READ, WRITE, SHARE, RESERVE };

struct order {
  uint64_t kind;
  uint64_t words[4];
};

// Makes one call of the card. It may be called from any thread, callback or signal handler.
struct reply forward(const struct request* request);

// Carries out an order about the program's memory, and gives the answer. No address can crash it.
uint64_t carry_out(const struct order* order, int shared_file);

// Starts the card's process, which gets the two files. Gives whether that worked.
bool start_server(const char* path, int control_socket, int shared_file);

// Has the card report it if the CPU faults on these bytes, which stand for device memory.
void report_faults_in(uintptr_t start, size_t size);

// Gives a request's `origin`.
uintptr_t origin_of(uintptr_t caller);
