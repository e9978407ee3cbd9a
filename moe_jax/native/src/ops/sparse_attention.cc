// Native Sparse Attention's compressed branch, which also selects blocks, and attention over what
// was selected: its blocks, or DeepSeek Sparse Attention's tokens as pages of one.
#include <numeric>

#include "../attention_core.h"

namespace moe {
namespace {

constexpr int64_t kForcedBlocks = 3;  // the first and the latest two

// The sizes of an entry and of a block of tokens are in strides.
struct Selection {
  int64_t entry_size, block_size, count;

  // An entry's weight counts once for each stride that it shares with the block. NaN scores 0.
  float score(const KeyWeights& entries, int64_t block) const {
    const int64_t begin = block * block_size, end = begin + block_size;
    float sum = 0;
    for (int64_t i = std::max<int64_t>(begin - entry_size + 1, 0); i < std::min(end, entries.count);
         ++i) {
      sum += entries.weights[i] * float(std::min(i + entry_size, end) - std::max(i, begin));
    }
    return sum > 0 ? sum : 0;
  }

  // Writes the best of blocks 0 .. own in ascending order.
  void choose(const KeyWeights& entries, int64_t own, int32_t* blocks) const {
    if (own < count) return std::iota(blocks, blocks + own + 1, 0);
    // Scores are not negative, so their bits order as they do, and above those of no candidate.
    std::vector<int32_t> ranks(round_up(own, kPanel), -1);
    for (int64_t block = 1; block < own - 1; ++block) {
      const float value = score(entries, block);
      std::memcpy(&ranks[block], &value, sizeof value);
    }
    blocks[0] = 0, blocks[1] = own - 1, blocks[2] = own;
    for (int64_t i = kForcedBlocks; i < count; ++i) {
      blocks[i] = kernels().take_largest(ranks.data(), ranks.size());
    }
    std::sort(blocks, blocks + count);
  }
};

}  // namespace

void compressed_attention(Call& call) {
  const int64_t block = call.integer("block"), stride = call.integer("stride");
  const int64_t select_block = call.integer("select_block");
  const Attention attention(call, {/*is_causal=*/true, /*window=*/0, block, stride});
  const Array result = call.result();
  const Selection selection{block / stride, select_block / stride, result.dim(2)};
  require(select_block > 0 && selection.count >= kForcedBlocks, "too few tokens are selected");
  int32_t* blocks = result.as<int32_t>(attention.tokens() * attention.kv_heads() * selection.count);
  std::fill_n(blocks, result.size(), -1);
  const auto select = [&](const KeyWeights& entries) {
    if (entries.position < 0) return;
    const int64_t row = entries.token * attention.kv_heads() + entries.head;
    selection.choose(entries, entries.position / select_block, blocks + row * selection.count);
  };
  attention.run(attention.tile_sequences(call), select);
}

// Each key/value head of each token is a sequence with pages of its own. A token that only adds a
// key to those of the one before joins its tile, as in dense attention.
void selected_attention(Call& call) {
  const Attention attention(call, {/*is_causal=*/true});
  const int64_t tokens = attention.tokens(), heads = attention.kv_heads();
  const Array table = call.operand();
  const int64_t width = table.dim(table.rank - 1);
  const int32_t* pages = table.as<int32_t>(tokens * heads * width);
  const int32_t* lens = call.operand().as<int32_t>(tokens * heads);
  std::vector<QueryTile> tiles;
  tiles.reserve(tokens * heads);
  // Head by head, because neighbouring tokens select many of the same blocks.
  for (int64_t head = 0; head < heads; ++head) {
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t row = token * heads + head;
      const int64_t length = std::clamp<int64_t>(lens[row], 0, width * attention.page_size());
      const int32_t* own = pages + row * width;
      QueryTile* last = token > 0 ? &tiles.back() : nullptr;
      if (last && last->tokens < attention.tile_tokens() && length == last->length + 1 &&
          std::equal(own, own + ceil_div(last->length, attention.page_size()), last->pages)) {
        last->pages = own, ++last->tokens, ++last->length;
      } else {
        tiles.push_back({own, token, 1, head, 1, length, length - 1, attention.sharing()});
      }
    }
  }
  attention.run(std::move(tiles));
}

}  // namespace moe
