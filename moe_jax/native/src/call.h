// One call from XLA, as the ops see it. Only bindings.cc knows XLA's own types.
#pragma once

#include <string_view>

#include "array.h"
#include "pool.h"

namespace moe {

class Call {
 public:
  // Operands and results are each taken in order.
  virtual Array operand() = 0;
  virtual Array result() = 0;
  virtual int64_t integer(std::string_view name) const = 0;
  virtual const int64_t* integers(std::string_view name, size_t count) const = 0;
  virtual float real(std::string_view name) const = 0;
  virtual const Pool& pool() const = 0;

 protected:
  ~Call() = default;
};

// moe_jax/native/calls.py passes the operands and attributes that each of these takes.
void route(Call& call);
void dispatch(Call& call);
void combine(Call& call);
void grouped_matmul(Call& call);
void head_matmul(Call& call);
void moe_ffn(Call& call);
void write_cache(Call& call);
void compress(Call& call);
void attention(Call& call);
void compressed_attention(Call& call);
void selected_attention(Call& call);

// And moe_jax/native/probes.py those of these.
void probe_read(Call& call);
void probe_arithmetic(Call& call);

}  // namespace moe
