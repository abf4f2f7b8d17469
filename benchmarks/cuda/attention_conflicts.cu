// Runs the flash attention kernels in the GPU simulator and prints how they use memory. It fails if
// any access to shared memory has a bank conflict.

#include <cstdio>
#include <string>
#include <vector>

#include "gpusim/control.hpp"
#include "zeropar/backend/cuda/attention.hpp"
#include "zeropar/backend/cuda/documents.hpp"

namespace {

namespace zp = zeropar;
namespace backend = zeropar::detail::cuda;

/// Addresses do not depend on the values, so every array holds zeros.
class Zeros {
 public:
  explicit Zeros(const backend::Queue& queue) : stream_(queue.stream()) {}

  template <class T>
  T* array(zp::Index count) {
    const std::size_t bytes = zp::detail::to_size(count) * sizeof(T);
    void* data = nullptr;
    backend::check(cudaMalloc(&data, bytes), "cudaMalloc");
    arrays_.emplace_back(data);
    backend::check(cudaMemsetAsync(data, 0, bytes, stream_), "cudaMemsetAsync");
    return static_cast<T*>(data);
  }

 private:
  cudaStream_t stream_;
  std::vector<backend::Owned<void*, cudaFree>> arrays_;
};

template <class T>
void run_both_passes(backend::Queue& queue, const zp::detail::kernels::AttentionShape& s,
                     bool drops, bool packed = false) {
  Zeros zeros(queue);
  zp::detail::kernels::AttentionDocuments documents;
  if (packed) {  // each token ends a document
    auto* spans = zeros.array<zp::detail::kernels::Span>(s.batch * s.sequence);
    compute(queue,
            zp::detail::kernels::FindDocuments{spans, zeros.array<zp::Token>(s.batch * s.sequence),
                                               s.batch, s.sequence, 0});
    documents.table = {spans, s.sequence};
  }
  zp::detail::kernels::AttentionDropout dropout;
  if (drops) dropout.noise = {zeros.array<zp::detail::kernels::StepState>(1), 1, 0, 6554, 1 / 0.9F};
  const auto of_heads = [&](zp::Index heads) {
    return zeros.array<T>(s.batch * s.sequence * heads * s.head_size);
  };
  const zp::detail::kernels::AttentionForward<T> f{
      of_heads(s.heads),
      zeros.array<float>(s.batch * s.heads * s.sequence),
      of_heads(s.heads),
      of_heads(s.kv_heads),
      of_heads(s.kv_heads),
      s,
      dropout,
      documents};
  compute(queue, f);
  compute(queue, zp::detail::kernels::AttentionBackward<T>{of_heads(s.heads), of_heads(s.kv_heads),
                                                           of_heads(s.kv_heads), of_heads(s.heads),
                                                           f.q, f.k, f.v, f.out, f.log_sum_exp, s,
                                                           dropout, documents});
  backend::check(cudaStreamSynchronize(queue.stream()), "cudaStreamSynchronize");
}

/// Prints a row for each kernel, and says whether all of them ran with no conflict.
template <class T>
bool measure(backend::Queue& queue, zp::Index head_size, bool drops) {
  gpusim::reset_statistics();
  // Whole and partial tiles, all three masks, and both ways to store dk and dv.
  run_both_passes<T>(queue, {1, 512, 1, 1, head_size, 0.125F, true}, drops);
  run_both_passes<T>(queue, {1, 200, 2, 1, head_size, 0.125F, false}, drops);
  run_both_passes<T>(queue, {1, 256, 1, 1, head_size, 0.125F, true}, drops, true);
  bool clean = true;
  for (const char* kernel :
       {"flash_forward", "flash_query_gradients", "flash_key_gradients", "flash_sum_parts"}) {
    const gpusim::KernelStatistics s = gpusim::kernel_statistics(kernel);
    const std::string counts =
        zp::detail::concat("| `", kernel, "` | ", zp::dtype_of<T>, " | ", head_size, " | ",
                           drops ? "Yes" : "No", " | ", s.warp_instructions, " | ",
                           s.shared_accesses, " | ", s.bank_conflicts, " | ", s.global_accesses);
    std::printf("%s | %.3f |\n", counts.c_str(),
                static_cast<double>(s.sectors) / static_cast<double>(s.ideal_sectors));
    clean = clean && s.launches > 0 && s.bank_conflicts == 0;
  }
  return clean;
}

}  // namespace

int main() {
  backend::Device gpu(zp::detail::DeviceOptions{.attention = zp::AttentionKernels::builtin});
  backend::Queue queue(gpu, zp::detail::StreamRole::compute);
  std::puts(
      "| Kernel | Type | Head size | Dropout | Warp instructions | Shared accesses | Bank "
      "conflicts "
      "| Global accesses | Sectors / fewest possible |\n"
      "|---|---|--:|---|--:|--:|--:|--:|--:|");
  bool clean = true;
  for (const zp::Index head_size : {64, 128}) {
    clean = measure<zp::BFloat16>(queue, head_size, false) && clean;
    clean = measure<zp::Float16>(queue, head_size, false) && clean;
    clean = measure<zp::BFloat16>(queue, head_size, true) && clean;
  }
  for (const zp::Index head_size : {32, 96, 256})
    clean = measure<zp::BFloat16>(queue, head_size, false) && clean;
  if (!clean) std::fputs("A flash kernel had a bank conflict, or did not run.\n", stderr);
  return clean ? 0 : 1;
}
