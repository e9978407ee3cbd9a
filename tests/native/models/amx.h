// The primitives of isa/amx_tiles.h, on the models.

inline void configure_tiles(const AmxShapes& shapes) { model::ldtilecfg(&shapes); }
inline void release_tiles() { model::tilerelease(); }

template <int kTile>
void zero_tile() {
  model::tilezero(kTile);
}
template <int kTile>
void load_tile(const void* from, int64_t stride) {
  model::tileloadd(kTile, from, stride);
}
template <int kTile>
void store_tile(void* to, int64_t stride) {
  model::tilestored(kTile, to, stride);
}
template <int kSums, int kA, int kB>
void add_int8_tile_product() {
  model::tdpbssd(kSums, kA, kB);
}
template <int kSums, int kA, int kB>
void add_bfloat16_tile_product() {
  model::tdpbf16ps(kSums, kA, kB);
}
