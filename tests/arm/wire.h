// What relay.cc, on the host, and guest.cc, under the emulator, say to each other.
//
// The relay sends the name of an op and its number of threads. The guest runs that op, and asks
// for each operand, result and attribute when the op does. It ends with kDone and the contents of
// the results, or with kFailed and a message.
//
// The build defines FOR_EACH_OP from the declarations in call.h.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

#include "call.h"

namespace moe {

enum class Message { kOperand, kResult, kInteger, kIntegers, kReal, kDone, kFailed };

// Both ends are little-endian and have the same sizes, so values travel as their bytes.
struct Wire {
  std::FILE *in, *out;

  void write(const void* data, size_t bytes) {
    require(std::fwrite(data, 1, bytes, out) == bytes, "the other end has gone");
  }
  void read(void* data, size_t bytes) {
    std::fflush(out);
    require(std::fread(data, 1, bytes, in) == bytes, "the other end has gone");
  }

  template <class T>
  void send(T value) {
    write(&value, sizeof value);
  }
  template <class T>
  T receive() {
    T value;
    read(&value, sizeof value);
    return value;
  }

  template <class T>
  void send_list(const T* data, size_t count) {
    send(count);
    write(data, count * sizeof(T));
  }
  template <class List>
  List receive_list() {
    List list(receive<size_t>(), 0);
    read(list.data(), list.size() * sizeof list[0]);
    return list;
  }

  void send_text(std::string_view text) { send_list(text.data(), text.size()); }
  std::string receive_text() { return receive_list<std::string>(); }
};

inline size_t bytes_of(const Array& array) { return array.size() * array.item_bytes; }

}  // namespace moe
