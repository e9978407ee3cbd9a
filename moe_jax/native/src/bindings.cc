// The library's exported symbols: one XLA FFI handler per op, their list, and its two settings.
#include <atomic>
#include <climits>
#include <string>

#include "call.h"
#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace moe {
namespace {

namespace ffi = xla::ffi;

std::atomic<int> most_threads{INT_MAX};

template <class T>
T checked(ffi::ErrorOr<T> value) {
  if (value.has_error()) throw std::invalid_argument(value.error().message());
  return *value;
}

Array view(ffi::AnyBuffer buffer) {
  const ffi::DataType type = buffer.element_type();
  const DType dtype = type == ffi::F32        ? DType::kFloat32
                      : type == ffi::BF16     ? DType::kBFloat16
                      : type == ffi::F16      ? DType::kFloat16
                      : type == ffi::F8E4M3FN ? DType::kFloat8
                      : type == ffi::S8       ? DType::kInt8
                                              : DType::kOther;
  const auto dims = buffer.dimensions();
  return {static_cast<byte*>(buffer.untyped_data()), dtype, int64_t(ffi::ByteWidth(type)),
          dims.begin(), int64_t(dims.size())};
}

class XlaCall final : public Call {
 public:
  XlaCall(ffi::ThreadPool& threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
          ffi::Dictionary attributes)
      : pool_(std::min<int64_t>(threads.num_threads(), most_threads),
              [&threads](std::function<void()> task) { threads.Schedule(std::move(task)); }),
        operands_(operands),
        results_(results),
        attributes_(attributes) {}

  Array operand() override { return view(checked(operands_.get<ffi::AnyBuffer>(next_operand_++))); }
  Array result() override { return view(*checked(results_.get<ffi::AnyBuffer>(next_result_++))); }
  int64_t integer(std::string_view name) const override {
    return checked(attributes_.get<int64_t>(name));
  }
  const int64_t* integers(std::string_view name, size_t count) const override {
    const auto values = checked(attributes_.get<ffi::Span<const int64_t>>(name));
    require(values.size() == count, "an attribute has the wrong length");
    return values.begin();
  }
  float real(std::string_view name) const override { return checked(attributes_.get<float>(name)); }
  const Pool& pool() const override { return pool_; }

 private:
  Pool pool_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  size_t next_operand_ = 0, next_result_ = 0;
};

template <void (*op)(Call&)>
ffi::Error handle(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    XlaCall call(threads, operands, results, attributes);
    op(call);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "moe-jax: no memory for a kernel's scratch space"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("moe-jax: ") + error.what());
  }
}

}  // namespace
}  // namespace moe

#pragma GCC visibility push(default)

#define MOE_EXPORT(op)                    \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(          \
      moe_jax_##op, moe::handle<moe::op>, \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
MOE_FOR_EACH_HANDLER(MOE_EXPORT)

// The handlers' symbols, with spaces between them.
#define MOE_SYMBOL(op) "moe_jax_" #op " "
extern "C" const char* moe_jax_handlers() { return MOE_FOR_EACH_HANDLER(MOE_SYMBOL); }

// Returns the name of the set now in use, or null if this processor cannot run the one asked for.
extern "C" const char* moe_jax_select_instruction_set(const char* name) {
  const moe::Kernels* kernels = moe::select_kernels(name);
  return kernels ? kernels->name : nullptr;
}

// The name of the best set that this processor has for an index of 0, and so on; then null.
extern "C" const char* moe_jax_instruction_set(int index) {
  const moe::Kernels* kernels = moe::supported_kernels(index);
  return kernels ? kernels->name : nullptr;
}

extern "C" const char* moe_jax_instruction_set_fault(const char* name) {
  return moe::kernels_fault(name);
}

extern "C" void moe_jax_limit_threads(int count) { moe::most_threads = count; }

#pragma GCC visibility pop
