// Group-limited top-k routing.
#include "../call.h"
#include "../kernels.h"

namespace moe {

void route(Call& call) {
  const Array logits = call.operand(), ids = call.result();
  const int64_t tokens = logits.dim(0), experts = logits.dim(1), top_k = ids.dim(1);
  logits.require_floats(tokens * experts);
  const Router router{logits,
                      call.operand().as<float>(experts),
                      ids.as<int32_t>(tokens * top_k),
                      call.result().as<float>(tokens * top_k),
                      experts,
                      top_k,
                      call.integer("num_groups"),
                      call.integer("top_groups"),
                      call.integer("group_terms"),
                      Scoring(call.integer("scoring")),
                      call.integer("normalize") != 0,
                      call.real("scale")};
  require(0 < router.top_groups && router.top_groups <= router.groups &&
              experts % router.groups == 0 && 0 < top_k &&
              top_k <= experts / router.groups * router.top_groups,
          "the routing setup is impossible");
  require(experts <= 1 << kExpertIdBits, "there are too many experts");

  if (tokens <= kPanel) return kernels().route_tokens(router, 0, tokens);
  call.pool().for_rows(ceil_div(tokens, kPanel), kPanel * experts, [&](int64_t begin, int64_t end) {
    kernels().route_tokens(router, begin * kPanel, std::min(end * kPanel, tokens));
  });
}

}  // namespace moe
