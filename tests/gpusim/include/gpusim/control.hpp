// What a test can set in, and ask of, the GPU simulator. Every function is thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace gpusim {

/// The simulated machine. The environment variables give the values that a process starts with.
struct Settings {
  std::uint64_t seed = 1;       ///< GPUSIM_SEED: orders streams, blocks and warps
  bool has_driver = true;       ///< GPUSIM_DRIVER=0 removes it
  int devices = 8;              ///< GPUSIM_DEVICES, 0 to 64
  int compute_capability = 80;  ///< GPUSIM_COMPUTE_CAPABILITY: 10 * major + minor
  int multiprocessors = 4;      ///< GPUSIM_MULTIPROCESSORS: few, so that grid-stride loops do loop
  std::size_t memory_bytes = std::size_t{8} << 30;  ///< GPUSIM_MEMORY_MB: of each device
  bool peer_access = true;                          ///< GPUSIM_PEER_ACCESS=0 forbids it
  int stall_ms = 60'000;     ///< GPUSIM_STALL_MS: a blocking call gives up after this long idle
  bool runs_unasked = true;  ///< if false, work runs only while a host thread waits or polls
  /// GPUSIM_LAUNCH_QUEUE: how many operations a stream holds. A call that adds one more blocks.
  std::size_t launch_queue = 1024;
  /// GPUSIM_DRIVER_LOCK=1: while a call is blocked on a full queue, so is every other CUDA call.
  bool driver_lock = false;
  int driver_version = 0;         ///< GPUSIM_DRIVER_VERSION, such as 12020; 0 is the toolkit's
  int nccl_version = 0;           ///< GPUSIM_NCCL_VERSION, such as 22105; 0 is the header's
  bool nccl_abort_hangs = false;  ///< GPUSIM_NCCL_ABORT_HANGS=1: ncclCommAbort never returns
  /// GPUSIM_BROKEN_KERNEL: kernels whose demangled name contains this do nothing.
  std::string broken_kernel{};
};

Settings settings();
/// NCCL then reads its environment variables again, as in a new process.
void configure(const Settings& settings);
void set_seed(std::uint64_t seed);

/// Applies settings until the end of the scope.
class ScopedSettings {
 public:
  explicit ScopedSettings(const Settings& wanted) { configure(wanted); }
  ScopedSettings(const ScopedSettings&) = delete;
  ScopedSettings& operator=(const ScopedSettings&) = delete;
  ~ScopedSettings() { configure(previous_); }

 private:
  Settings previous_ = settings();
};

/// Returns and forgets the broken rules recorded so far, revives the devices that they poisoned
/// and clears the calling thread's last error. A fault that nobody takes fails the process at exit.
std::vector<std::string> take_faults();

/// Totals over all devices since the last `reset_statistics`. A replayed graph counts its contents.
struct Counters {
  std::uint64_t kernel_launches = 0;
  std::uint64_t graph_launches = 0;
  std::uint64_t gemms = 0;
  std::uint64_t gemm_flops = 0;
  std::uint64_t misaligned_gemms = 0;  ///< a pointer, leading dimension or stride off 16 bytes
  std::uint64_t nccl_operations = 0;
  /// Launches that no event orders after the latest one of another communicator on their device.
  std::uint64_t overlapping_nccl_launches = 0;
  std::uint64_t blocking_nccl_splits = 0;  ///< whose child blocks, and cannot be aborted safely
  std::uint64_t copies = 0;
  std::uint64_t host_synchronizations = 0;  ///< blocking calls, cudaMemcpy and cudaFree included
  std::uint64_t host_queries = 0;           ///< cudaEventQuery and cudaStreamQuery
  std::uint64_t device_allocations = 0;     ///< cudaMalloc and cudaMallocAsync
  std::uint64_t host_allocations = 0;       ///< cudaMallocHost and cudaHostAlloc
};

/// Sums over the launches of a kernel that have run.
struct KernelStatistics {
  std::uint64_t launches = 0;
  std::uint64_t warp_instructions = 0;
  std::uint64_t global_bytes_read = 0;  ///< as requested, lane by lane
  std::uint64_t global_bytes_written = 0;
  std::uint64_t distinct_bytes_read = 0;  ///< each byte once per launch
  std::uint64_t distinct_bytes_written = 0;
  std::uint64_t global_accesses = 0;  ///< one per instruction and warp
  std::uint64_t sectors = 0;          ///< 32-byte sectors that those accesses touched
  std::uint64_t ideal_sectors = 0;    ///< the fewest that could hold the same bytes
  std::uint64_t shared_accesses = 0;  ///< one per instruction and warp
  std::uint64_t bank_conflicts = 0;   ///< extra passes that those accesses needed
  std::map<std::string, std::uint64_t> bank_conflicts_by_opcode;

  KernelStatistics& operator+=(const KernelStatistics& other);
};

Counters counters();
/// By demangled name.
std::map<std::string, KernelStatistics> kernel_statistics();
/// Summed over the kernels whose demangled name contains `name_part`.
KernelStatistics kernel_statistics(const std::string& name_part);
/// Zeroes the counters and the kernel statistics; `unlaunched_kernels` is not affected.
void reset_statistics();

/// Demangled names of the kernels linked into this program that have not run yet.
std::vector<std::string> unlaunched_kernels();

std::size_t device_bytes_in_use(int device);

/// Makes device memory count as never written, for a test that recycles a pooled buffer.
void mark_uninitialized(void* device_pointer, std::size_t bytes);

/// From now on the existing communicators of `device` report ncclRemoteError, and their operations
/// never finish until they are aborted. NCCL 2.18 reports nothing.
void inject_nccl_error(int device);
/// The same with no error, as when a link goes silent.
void stall_nccl(int device);

}  // namespace gpusim
