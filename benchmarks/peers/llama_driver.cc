// Runs the tokens that llama_peers.py sends through llama.cpp, or with -DIK through ik_llama.cpp.
//
// Their own benchmarks choose the tokens: random ones, or one token for a whole batch, which then
// reads one token's experts. They also prefill again for every repetition.
//
// Usage: llama_driver FILE.gguf [SETTING VALUE]...
// Each line of standard input is a command, and gets one line of numbers in reply.

#include <llama.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace {

using Settings = std::map<std::string, int>;

[[noreturn]] void Fail(const std::string& message) {
  std::cerr << "llama_driver: " << message << "\n";
  std::exit(1);
}

template <typename T = int>
T Read(std::istream& in) {
  T value;
  if (!(in >> value)) Fail("a command ended early");
  return value;
}

Settings ReadSettings(std::istream& in) {
  Settings settings;
  for (std::string name; in >> name;) settings[name] = Read(in);
  return settings;
}

// Moves a setting into the field of `params` that has its name.
#define TAKE(field) \
  if (auto found = settings.extract(#field)) params.field = decltype(params.field)(found.mapped())

llama_model* Load(const char* path, Settings settings) {
  llama_model_params params = llama_model_default_params();
  params.n_gpu_layers = 0;
#ifdef IK
  params.use_mmap = false;  // A mapped file gets no huge pages.
  TAKE(mla);
  TAKE(repack_tensors);
  TAKE(merge_qkv);
  TAKE(merge_up_gate_exps);
#else
  params.load_mode = LLAMA_LOAD_MODE_NONE;
  TAKE(use_extra_bufts);
#endif
  if (!settings.empty()) Fail("a model has no setting " + settings.begin()->first);
  llama_model* model = llama_model_load_from_file(path, params);
  if (!model) Fail(std::string("could not load ") + path);
  return model;
}

// A cache and its sequences.
class Context {
 public:
  Context(llama_model* model, Settings settings) {
    llama_context_params params = llama_context_default_params();
    TAKE(n_ctx);
    TAKE(n_seq_max);
    TAKE(n_ubatch);
    TAKE(n_threads);
    params.n_batch = params.n_ctx;
    params.n_threads_batch = params.n_threads;
#ifdef IK
    vocabulary_ = llama_n_vocab(model);
    TAKE(flash_attn);
    TAKE(mla_attn);
    TAKE(fused_moe_up_gate);
    TAKE(rope_cache);
#else
    vocabulary_ = llama_vocab_n_tokens(llama_model_get_vocab(model));
    TAKE(flash_attn_type);
    TAKE(kv_unified);
#endif
    if (!settings.empty()) Fail("a context has no setting " + settings.begin()->first);
    context_ = llama_init_from_model(model, params);
    if (!context_) Fail("could not make a context");
#ifndef IK
    ggml_threadpool_params pool = ggml_threadpool_params_default(params.n_threads);
    llama_attach_threadpool(context_, ggml_threadpool_new(&pool), nullptr);
#endif
    batch_ = llama_batch_init(params.n_batch, 0, 1);
    lengths_.resize(params.n_seq_max);
  }

  // Each step is a count of tokens, and then a sequence and an id for each. For each step, replies
  // with its seconds and the most likely token after each sequence.
  void Run(std::istream& in, std::ostream& out) {
    for (int count; in >> count;) {
      ReadBatch(in, count, /*every_output=*/false);
      const auto start = std::chrono::steady_clock::now();
      Decode();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      out << taken.count() << ' ';
      for (int i = 0; i < count; ++i) {
        if (!batch_.logits[i]) continue;
        const float* logits = llama_get_logits_ith(context_, i);
        out << std::max_element(logits, logits + vocabulary_) - logits << ' ';
      }
    }
  }

  // Runs one step, and writes the float32 logits after each of its tokens to the file named next.
  void WriteLogits(std::istream& in) {
    ReadBatch(in, Read(in), /*every_output=*/true);
    Decode();
    std::string path;
    std::getline(in >> std::ws, path);
    std::FILE* file = std::fopen(path.c_str(), "wb");
    if (!file) Fail("could not write " + path);
    std::fwrite(llama_get_logits(context_), sizeof(float) * vocabulary_, batch_.n_tokens, file);
    std::fclose(file);
  }

  // Makes the cache hold sequence 0 `copies` times. Each copy arrives as sequence 1, and joins it.
  void Repeat(int copies) {
#ifdef IK
    std::vector<uint8_t> state(llama_state_seq_get_size(context_, 0, 0));
    llama_state_seq_get_data(context_, state.data(), state.size(), 0, 0);
#else
    std::vector<uint8_t> state(llama_state_seq_get_size(context_, 0));
    llama_state_seq_get_data(context_, state.data(), state.size(), 0);
#endif
    for (int copy = 1; copy < copies; ++copy) {
#ifdef IK
      const bool restored = llama_state_seq_set_data(context_, state.data(), state.size(), 1, 0);
      llama_kv_cache_seq_cp(context_, 1, 0, -1, -1);
#else
      const bool restored = llama_state_seq_set_data(context_, state.data(), state.size(), 1);
      llama_memory_seq_cp(llama_get_memory(context_), 1, 0, -1, -1);
#endif
      if (!restored) Fail("could not copy the cache");
      Clear(1);
    }
  }

  void Clear(int sequence) {
#ifdef IK
    llama_kv_cache_seq_rm(context_, sequence, -1, -1);
#else
    llama_memory_seq_rm(llama_get_memory(context_), sequence, -1, -1);
#endif
    lengths_.at(sequence) = 0;
  }

 private:
  void ReadBatch(std::istream& in, int count, bool every_output) {
    if (count > int(llama_n_batch(context_))) Fail("a step has more tokens than the cache");
    batch_.n_tokens = count;
    for (int i = 0; i < count; ++i) {
      const int sequence = batch_.seq_id[i][0] = Read(in);
      batch_.n_seq_id[i] = 1;
      batch_.token[i] = Read(in);
      batch_.pos[i] = lengths_.at(sequence)++;
      batch_.logits[i] = true;
      if (!every_output && i && batch_.seq_id[i - 1][0] == sequence) batch_.logits[i - 1] = false;
    }
  }

  void Decode() {
    if (const int status = llama_decode(context_, batch_)) {
      Fail("llama_decode returned " + std::to_string(status));
    }
    llama_synchronize(context_);
  }

  int vocabulary_;
  llama_context* context_;
  llama_batch batch_;
  std::vector<int> lengths_;
};

void LogErrors(ggml_log_level level, const char* text, void*) {
  if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) Fail("name a GGUF file");
  std::FILE* replies = fdopen(dup(STDOUT_FILENO), "w");
  std::freopen("/dev/null", "w", stdout);  // ik_llama.cpp prints its progress there.
  std::stringstream settings;
  for (int i = 2; i < argc; ++i) settings << argv[i] << ' ';
  llama_log_set(LogErrors, nullptr);
  llama_backend_init();
  llama_model* model = Load(argv[1], ReadSettings(settings));

  std::vector<Context> contexts;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream in(line);
    std::ostringstream out;
    const auto command = Read<std::string>(in);
    if (command == "open") {
      out << contexts.size();
      contexts.emplace_back(model, ReadSettings(in));
    } else if (Context& context = contexts.at(Read(in)); command == "run") {
      context.Run(in, out);
    } else if (command == "logits") {
      context.WriteLogits(in);
    } else if (command == "repeat") {
      context.Repeat(Read(in));
    } else if (command == "clear") {
      context.Clear(Read(in));
    } else {
      Fail("there is no command " + command);
    }
    std::fprintf(replies, "%s\n", out.str().c_str());
    std::fflush(replies);
  }
}
