// With bindings.cc, a stand-in for the native library that runs every op in guest.cc under QEMU.
// Its "instruction sets" are the processors to emulate, each of which chooses its own kernels.
#include <spawn.h>
#include <unistd.h>

#include <fcntl.h>
#include <mutex>

#include "kernels.h"
#include "wire.h"

namespace moe {
namespace {

Wire start_guest(const char* processor) {
  int to_guest[2], from_guest[2];
  require(pipe2(to_guest, O_CLOEXEC) == 0 && pipe2(from_guest, O_CLOEXEC) == 0, "no pipes");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, to_guest[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, from_guest[1], STDOUT_FILENO);
  const char* command[] = {"qemu-aarch64", "-cpu", processor, GUEST_PATH, nullptr};
  const int error =
      posix_spawnp(nullptr, command[0], &actions, nullptr, const_cast<char**>(command), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(to_guest[0]), close(from_guest[1]);
  require(error == 0, "qemu-aarch64 does not start");
  return {fdopen(from_guest[0], "r"), fdopen(to_guest[1], "w")};
}

struct Processor : Kernels {
  explicit Processor(const char* model) : Kernels{} { name = model; }
  Wire wire{};  // to its guest, which ends when the wire closes
};

Processor processors[] = {Processor(WITH_DOT_PRODUCT), Processor(WITHOUT_DOT_PRODUCT)};
Processor* selected = processors;
std::mutex one_call_at_a_time;

// Results travel out as well, because one may be a donated operand.
void send_array(Wire& wire, const Array& array) {
  wire.send(array);
  wire.send_list(array.dims, array.rank);
  wire.write(array.data, bytes_of(array));
}

void answer(Wire& wire, Call& call) {
  std::vector<Array> results;
  for (;;) {
    switch (wire.receive<Message>()) {
      case Message::kOperand:
        send_array(wire, call.operand());
        break;
      case Message::kResult:
        send_array(wire, results.emplace_back(call.result()));
        break;
      case Message::kInteger:
        wire.send(call.integer(wire.receive_text()));
        break;
      case Message::kIntegers: {
        const std::string name = wire.receive_text();
        const auto count = wire.receive<size_t>();
        wire.send_list(call.integers(name, count), count);
        break;
      }
      case Message::kReal:
        wire.send(call.real(wire.receive_text()));
        break;
      case Message::kDone:
        for (const Array& result : results) wire.read(result.data, bytes_of(result));
        return;
      case Message::kFailed:
        throw std::invalid_argument(wire.receive_text());
    }
  }
}

void relay(const char* op, Call& call) {
  const std::lock_guard lock(one_call_at_a_time);
  Wire& wire = selected->wire;
  if (!wire.in) wire = start_guest(selected->name);
  try {
    wire.send_text(op);
    wire.send(call.pool().threads());
    answer(wire, call);
  } catch (...) {
    // The guest may have crashed or be in the middle of a call, so the next call gets a new one.
    std::fclose(wire.in), std::fclose(wire.out);
    wire = {};
    throw;
  }
}

}  // namespace

#define RELAY(op) \
  void op(Call& call) { relay(#op, call); }
MOE_FOR_EACH_HANDLER(RELAY)

const Kernels* supported_kernels(int index) {
  return size_t(index) < std::size(processors) ? &processors[index] : nullptr;
}

const char* kernels_fault(const char*) { return ""; }

const Kernels* select_kernels(const char* name) {
  for (Processor& processor : processors) {
    if (*name == '\0' || std::strcmp(name, processor.name) == 0) return selected = &processor;
  }
  return nullptr;
}

}  // namespace moe
