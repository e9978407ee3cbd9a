// The products' own multiply-adds, with no loads and enough independent sums to hide their latency.

// The compiler must assume that `x` is read and changed here, so it cannot hoist or drop its uses.
template <class Vector>
MOE_INLINE void disguise(Vector& x) {
#if defined(__x86_64__) && !defined(MOE_MODELS)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+m"(x));
#endif
}

struct AddFloatProducts {
  MOE_INLINE void operator()(Floats& sum, Floats a, Floats b) const {
    sum = multiply_add(a, b, sum);
  }
};

// One call of AddProducts does kProducts multiplications, and as many additions.
template <class Sum, class Factor, class AddProducts, int kProducts>
int64_t spin_products(int64_t steps) {
  constexpr int kRows = kRegisters / 4, kColumns = 3;
  Sum sums[kRows][kColumns];
  MOE_UNROLL for (auto& row : sums) { MOE_UNROLL for (Sum& sum : row) sum = Sum{}; }
  Factor a = Factor{} + 1, b = a;
  disguise(b);
  for (int64_t step = 0; step < steps; ++step) {
    MOE_UNROLL for (auto& row : sums) {
      MOE_UNROLL for (Sum& sum : row) {
        disguise(a);
        AddProducts{}(sum, a, b);
      }
    }
  }
  Sum total = {};
  MOE_UNROLL for (auto& row : sums) { MOE_UNROLL for (Sum& sum : row) total += sum; }
  disguise(total);
  return steps * kRows * kColumns * kProducts * 2;
}

// A vector of int8 weights holds four codes a lane, which a Dot multiplies in kSteps steps.
template <class Int8Dot>
constexpr ProbeKernels probe_kernels() {
  return {spin_products<Floats, Floats, AddFloatProducts, kLanes>,
          spin_products<Ints, Shorts, typename Int8Dot::AddProducts, 4 * kLanes / Int8Dot::kSteps>};
}
