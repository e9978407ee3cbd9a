// An Arm program that runs the ops which relay.cc asks for on its standard input.
// With an argument, it lists the instruction sets of its processor instead, the best first.
#include <deque>
#include <map>
#include <thread>

#include "kernels.h"
#include "wire.h"

namespace moe {
namespace {

// As XLA does for its threads. New threads inherit it.
void flush_subnormals_to_zero() { asm volatile("msr fpcr, %0" : : "r"(uint64_t(1) << 24)); }

class RelayedCall final : public Call {
 public:
  explicit RelayedCall(Wire& wire)
      : wire_(wire), pool_(wire.receive<int64_t>(), [](std::function<void()> task) {
          std::thread(std::move(task)).detach();
        }) {}

  Array operand() override { return fetch(Message::kOperand); }
  Array result() override { return results_.emplace_back(fetch(Message::kResult)); }
  int64_t integer(std::string_view name) const override {
    return ask(Message::kInteger, name).receive<int64_t>();
  }
  const int64_t* integers(std::string_view name, size_t count) const override {
    ask(Message::kIntegers, name).send(count);
    return receive_integers().data();
  }
  float real(std::string_view name) const override {
    return ask(Message::kReal, name).receive<float>();
  }
  const Pool& pool() const override { return pool_; }

  void finish() {
    wire_.send(Message::kDone);
    for (const Array& result : results_) wire_.write(result.data, bytes_of(result));
  }

 private:
  Wire& ask(Message message, std::string_view name) const {
    wire_.send(message);
    wire_.send_text(name);
    return wire_;
  }

  const std::vector<int64_t>& receive_integers() const {
    return lists_.emplace_back(wire_.receive_list<std::vector<int64_t>>());
  }

  Array fetch(Message message) {
    wire_.send(message);
    Array array = wire_.receive<Array>();
    array.dims = receive_integers().data();
    const size_t bytes = bytes_of(array);
    array.data = buffers_.try_emplace({array.data, bytes}, bytes).first->second.get();
    wire_.read(array.data, bytes);
    return array;
  }

  Wire& wire_;
  Pool pool_;
  mutable std::deque<std::vector<int64_t>> lists_;
  // By address on the host and size, so that a donated operand is its result here too.
  std::map<std::pair<byte*, size_t>, Scratch<byte>> buffers_;
  std::vector<Array> results_;
};

void serve() {
#define ENTRY(op) {#op, op},
  const std::map<std::string, void (*)(Call&)> ops{MOE_FOR_EACH_HANDLER(ENTRY)};
  Wire wire{stdin, stdout};
  flush_subnormals_to_zero();
  while (std::ungetc(std::getchar(), stdin) != EOF) {
    const auto op = ops.at(wire.receive_text());
    try {
      RelayedCall call(wire);
      op(call);
      call.finish();
    } catch (const std::exception& error) {
      wire.send(Message::kFailed);
      wire.send_text(error.what());
    }
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace moe

int main(int argument_count, char**) {
  if (argument_count == 1) return moe::serve(), 0;
  for (int i = 0; moe::supported_kernels(i); ++i) std::puts(moe::supported_kernels(i)->name);
}
