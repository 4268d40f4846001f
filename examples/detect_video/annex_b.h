// Cuts a raw H.264 stream into its frames, since the decoder takes one in each send.
#pragma once

#include <string_view>
#include <vector>

inline std::vector<std::string_view> frames_of(std::string_view stream) {
  const std::string_view start_code("\0\0\1", 3);
  std::vector<std::string_view> frames;
  size_t frame_start = 0;
  bool has_slice = false;
  for (size_t at = stream.find(start_code); at != stream.npos && at + 4 < stream.size();
       at = stream.find(start_code, at + 3)) {
    int type = stream[at + 3] & 31;
    bool is_slice = type == 1 || type == 5;
    bool is_first_slice = is_slice && (stream[at + 4] & 128);  // it starts at macroblock 0
    bool is_header = type >= 6 && type <= 9;
    if (has_slice && (is_first_slice || is_header)) {
      frames.push_back(stream.substr(frame_start, at - frame_start));
      frame_start = at;
      has_slice = false;
    }
    has_slice |= is_slice;
  }
  if (has_slice) frames.push_back(stream.substr(frame_start));
  return frames;
}
