// The back end's interface to cuDNN: its handles, its plans and the checks of their arguments.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "cudnn/attention.hpp"
#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim::cudnn {
namespace {

CudnnSettings settings_from_environment() {
  constexpr std::array<std::string_view, 12> defects{
      "none",        "out",       "log_sum_exp",  "dq",         "dk",      "dv",
      "one_element", "unwritten", "unrepeatable", "some_heads", "refusal", "failure"};
  CudnnSettings result;
  if (const char* given = std::getenv("GPUSIM_CUDNN_VERSION")) result.version = std::stoi(given);
  if (const char* given = std::getenv("GPUSIM_CUDNN_DEFECTIVE_DEVICE"))
    result.defective_device = std::stoi(given);
  if (const char* given = std::getenv("GPUSIM_CUDNN_DEFECT")) {
    const auto* found = std::ranges::find(defects, given);
    if (found == defects.end()) {
      std::fprintf(stderr, "gpusim: GPUSIM_CUDNN_DEFECT='%s' is no CudnnDefect\n", given);
      std::_Exit(EXIT_FAILURE);
    }
    result.defect = static_cast<CudnnDefect>(found - defects.begin());
  }
  return result;
}

/// The machine's lock guards it.
struct State {
  CudnnSettings settings = settings_from_environment();
  std::uint64_t plans = 0, calls = 0;

  CudnnDefect defect_of(int device) const {
    const int chosen = settings.defective_device;
    return chosen < 0 || chosen == device ? settings.defect : CudnnDefect::none;
  }
};

State& state() {
  static State all;
  return all;
}

void call(const char* name, const std::function<void(Machine&)>& body) {
  if (guarded_call(name, 1, body) != 0) throw api::Failure(text(name, " failed"));
}

/// NVIDIA's support table and the frontend's checks. The back end's rules must imply these.
const char* unsupported(const api::Problem& p, int generation, int version) {
  const bool backward = p.pass == api::Pass::backward;
  if (p.dtype == zeropar::DType::fp32) return "fp32";
  if (version == 91000 || version == 91001) return "attention in this version";
  if (std::min({p.batch, p.sequence, p.heads, p.kv_heads, p.head_size}) < 1) return "a size of 0";
  if (p.batch > 65535 || p.heads > 65535) return "more than 65535 sequences or heads";
  if (p.heads % p.kv_heads != 0) return "uneven groups of heads";
  if ((p.head_size | p.query_stride | p.key_stride) % 8 != 0) return "rows that are not aligned";
  if (p.query_stride < p.heads * p.head_size || p.key_stride < p.kv_heads * p.head_size)
    return "tokens that overlap";
  const bool wide = !backward || generation == 9 || (generation == 10 && version >= 92300);
  if (p.head_size > (wide ? 256 : 128)) return "this head size";
  if (p.packed() && generation < 9 && version < 91801) return "packed sequences on this GPU";
  if (!backward) return nullptr;
  if (p.sequence == 1) return "a backward pass over one token";
  if (p.packed() && (generation == 8 || generation == 12))
    return "a deterministic backward pass over packed sequences on this GPU";
  return generation == 10 && version < 91800 ? "determinism on this GPU" : nullptr;
}

/// Close to what the real plans ask for, which tests/cudnn/plans.cpp prints.
std::int64_t workspace_of(const api::Problem& p, int generation, int version) {
  if (p.pass == api::Pass::forward) return p.packed() ? 256 * p.batch : 256;
  const std::int64_t positions = (p.sequence + 127) / 128 * 128;
  const std::int64_t tokens = p.packed() ? p.packed_tokens : p.batch * p.sequence;
  const bool linear = generation == 10 || (generation == 9 && p.packed() && version >= 92500);
  return p.heads *
         (tokens * (8 * p.head_size + 4) + (linear ? 0 : 2 * p.batch * positions * positions));
}

/// What a handle's plans share with it.
struct Context {
  cudaStream_t stream;
  int device, capability;

  StreamPtr current_stream(Machine& machine) const {
    StreamPtr found = machine.stream(stream);
    if (device != this_thread().device || device != found->device) {
      reject("the handle belongs to device ", device, ", its stream to device ", found->device,
             ", and the current device is ", this_thread().device);
    }
    machine.require_healthy(device);
    return found;
  }
};

class Plan final : public api::Plan {
 public:
  Plan(const std::shared_ptr<Context>& context, const api::Problem& problem, std::int64_t bytes)
      : context_(context), problem_(std::make_shared<api::Problem>(problem)), bytes_(bytes) {}

  zeropar::Index workspace_bytes() const override { return bytes_; }

  void run(const api::Arguments& arguments) override {
    call("running a cuDNN plan", [&](Machine& machine) {
      const std::shared_ptr<Context> context = context_.lock();
      if (!context) reject("its handle was destroyed");
      const StreamPtr stream = context->current_stream(machine);
      check_addresses(machine, arguments);
      CudnnDefect defect = state().defect_of(context->device);
      if (defect == CudnnDefect::some_heads) {
        const bool all_heads = problem_->query_stride == problem_->heads * problem_->head_size;
        defect = all_heads ? CudnnDefect::none : CudnnDefect::dq;
      }
      if (defect == CudnnDefect::failure) throw Refusal{1};
      Step step = [=, plan = std::weak_ptr(problem_), bytes = bytes_](Execution& execution) {
        const auto problem = plan.lock();
        if (!problem) reject("its plan was destroyed, and its kernels with it");
        execution.memory.discard(address_of(arguments.workspace), bytes);
        attend(*problem, arguments, defect, execution.memory);
        return true;
      };
      machine.submit(stream, {"cuDNN's attention", [step] {
                                ++state().calls;
                                return step;
                              }});
    });
  }

 private:
  void check_addresses(const Machine& machine, const api::Arguments& a) const {
    std::vector<const void*> arrays{a.q, a.k, a.v, a.out, a.log_sum_exp, a.workspace};
    if (problem_->pass == api::Pass::backward)
      arrays.insert(arrays.end(), {a.dout, a.dq, a.dk, a.dv});
    if (problem_->packed()) {
      arrays.insert(arrays.end(), {a.slots.lengths, a.slots.query_offsets, a.slots.key_offsets,
                                   a.slots.log_sum_exp_offsets});
    }
    for (const void* array : arrays) {
      const auto allocation = machine.memory.find(address_of(array));
      if (!allocation || !allocation->on_device()) reject("an array is null or on the host");
      if (address_of(array) % 16 != 0) reject("an array is not aligned to 16 bytes");
    }
    for (const void* output : problem_->pass == api::Pass::forward
                                  ? std::vector<const void*>{a.out, a.log_sum_exp, a.workspace}
                                  : std::vector<const void*>{a.dq, a.dk, a.dv, a.workspace}) {
      if (std::ranges::count(arrays, output) > 1)
        reject("an output, or the workspace, is also another array");
    }
    if (!machine.memory.find(address_of(a.workspace))->holds(address_of(a.workspace), bytes_))
      reject("the workspace is not ", bytes_, " bytes of device memory");
  }

  std::weak_ptr<Context> context_;
  std::shared_ptr<const api::Problem> problem_;
  std::int64_t bytes_;
};

class Handle final : public api::Handle {
 public:
  explicit Handle(const Context& context) : context_(std::make_shared<Context>(context)) {}

  std::unique_ptr<api::Plan> plan(const api::Problem& problem) override {
    std::unique_ptr<api::Plan> plan;
    call("building a cuDNN plan", [&](Machine& machine) {
      context_->current_stream(machine);
      forbid_unsafe_call_during_capture();
      const int generation = context_->capability / 10;
      const int version = state().settings.version;
      if (const char* what = unsupported(problem, generation, version))
        reject("cuDNN does not support ", what);
      if (state().defect_of(context_->device) == CudnnDefect::refusal) throw Refusal{1};
      ++state().plans;
      plan = std::make_unique<Plan>(context_, problem, workspace_of(problem, generation, version));
    });
    return plan;
  }

 private:
  std::shared_ptr<Context> context_;
};

class Library final : public api::Library {
 public:
  int version() override {
    const std::lock_guard lock(Machine::instance().mutex);
    if (state().settings.version == 0) throw api::Failure("cuDNN cannot be loaded");
    return state().settings.version;
  }

  std::unique_ptr<api::Handle> open(cudaStream_t stream, int capability) override {
    const Context context{stream, this_thread().device, capability};
    call("creating a cuDNN handle", [&](Machine& machine) {
      if (!machine.settings.has_driver || machine.settings.devices == 0) throw Refusal{1};
      forbid_unsafe_call_during_capture();
      context.current_stream(machine);
      if (capability != machine.settings.compute_capability)
        reject("the GPU is no sm_", capability);
    });
    return std::make_unique<Handle>(context);
  }
};

State snapshot() {
  const std::lock_guard lock(Machine::instance().mutex);
  return state();
}

CudnnSettings exchange_settings(const CudnnSettings& wanted) {
  const std::lock_guard lock(Machine::instance().mutex);
  return std::exchange(state().settings, wanted);
}

}  // namespace
}  // namespace gpusim::cudnn

gpusim::ScopedCudnn::ScopedCudnn(const CudnnSettings& wanted)
    : previous_(cudnn::exchange_settings(wanted)),
      earlier_plans_(cudnn::snapshot().plans),
      earlier_calls_(cudnn::snapshot().calls) {}

gpusim::ScopedCudnn::~ScopedCudnn() { cudnn::exchange_settings(previous_); }

std::uint64_t gpusim::ScopedCudnn::plans_built() const {
  return cudnn::snapshot().plans - earlier_plans_;
}

std::uint64_t gpusim::ScopedCudnn::calls() const {
  return cudnn::snapshot().calls - earlier_calls_;
}

zeropar::detail::cudnn::Library* zeropar::detail::cudnn::zeropar_cudnn_library() {
  static gpusim::cudnn::Library library;
  return &library;
}
