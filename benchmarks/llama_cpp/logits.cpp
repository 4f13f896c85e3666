// `logits MODEL WINDOW` reads windows of int32 tokens, and writes llama.cpp's fp32 logits for every token.
// Its own perplexity tool would cut the text into other windows than the other contenders get.
#include <llama.h>

#include <cstdio>
#include <cstdlib>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const int window = std::atoi(argv[2]);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = window;
  options.n_threads = options.n_threads_batch = 2;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;
  const size_t logits = size_t(window) * llama_vocab_n_tokens(llama_model_get_vocab(model));

  llama_batch batch = llama_batch_init(window, 0, 1);
  batch.n_tokens = window;
  for (int i = 0; i < window; ++i)
    batch.pos[i] = i, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.logits[i] = 1;
  while (std::fread(batch.token, sizeof(llama_token), window, stdin) == size_t(window)) {
    llama_memory_clear(llama_get_memory(context), true);
    if (llama_decode(context, batch) != 0) return 1;
    std::fwrite(llama_get_logits(context), sizeof(float), logits, stdout);
  }
}
