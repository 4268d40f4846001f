// The functions that are not generated.
#include <stdarg.h>
#include <stdio.h>

#include "acl/acl_base.h"
#include "channel.h"

// The card gets the finished text in place of the format.
EXPORT void aclAppLog(aclLogLevel level, const char* function, const char* file, uint32_t line,
                      const char* format, ...) {
  if (!format) return;
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  struct request request = REQUEST("aclAppLog");
  PUT(request.words[0], level);
  PUT(request.words[1], function);
  PUT(request.words[2], file);
  PUT(request.words[3], line);
  PUT(request.words[4], &text[0]);
  forward(&request);
}

// Programs convert whole tensors one number at a time, so these two do not ask the card. A test
// holds them to ge_emu/card/float16.py.
enum { SIGN = 0x8000, LARGEST = 0x7BFF, SMALLEST_NORMAL = 0x0400, DROPPED_BITS = 13 };
static const uint32_t BIAS_DIFFERENCE = (127 - 15) << 23;

EXPORT float aclFloat16ToFloat(aclFloat16 half) {
  uint32_t magnitude = half & ~SIGN;
  float value = magnitude * 0x1p-24f;
  if (magnitude >= SMALLEST_NORMAL) {
    uint32_t bits = (magnitude << DROPPED_BITS) + BIAS_DIFFERENCE;
    memcpy(&value, &bits, sizeof value);
  }
  return half & SIGN ? -value : value;
}

EXPORT aclFloat16 aclFloatToFloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint32_t sign = (bits >> 16) & SIGN;
  float magnitude = __builtin_fabsf(value);
  if (!(magnitude <= 65504.0f)) return sign | LARGEST;
  if (magnitude < 0x1p-14f) {
    // Beside 0.5 a float has the step of a subnormal fp16, so the sum rounds as that does.
    return sign | (uint32_t)(((magnitude + 0.5f) - 0.5f) * 0x1p24f);
  }
  bits = (bits & 0x7FFFFFFF) - BIAS_DIFFERENCE;
  uint32_t is_odd = (bits >> DROPPED_BITS) & 1;
  return sign | (bits + (1 << (DROPPED_BITS - 1)) - 1 + is_odd) >> DROPPED_BITS;
}

// A request whose meaning the library need not know, for the binding of another language. Gives 0,
// or the code to fail with if there is no card.
EXPORT int geEmuRequest(const char* name, const uint64_t* words, size_t count, uint64_t* result) {
  struct request request = {0};
  snprintf(request.name, sizeof request.name, "%s", name);
  memcpy(request.words, words, (count < MOST_WORDS ? count : MOST_WORDS) * sizeof *words);
  struct reply reply = forward(&request);
  *result = reply.word;
  return reply.error;
}
