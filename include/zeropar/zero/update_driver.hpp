#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <vector>

#include "zeropar/backend/portable/stochastic_rounding.hpp"
#include "zeropar/zero/conveyor.hpp"
#include "zeropar/zero/tensor_norms.hpp"
#include "zeropar/zero/whole_matrices.hpp"

namespace zeropar::detail {

/// Streams the windows of a rank's state through their rules, wherever the state lives. The rules
/// run on the host if a GPU has offloaded its optimizer, and otherwise on the device.
template <Backend B>
class UpdateDriver {
 public:
  explicit UpdateDriver(const UpdatePlan<B>& plan)
      : plan_(plan),
        state_(plan.state()),
        zero_(state_.setup()),
        on_host_(zero_.host != nullptr && zero_.options.offload_optimizer),
        conveyor_(zero_, on_host_ ? Tier::host : Tier::device, plan.largest_window()),
        directions_(zero_.partition.flats().size()) {
    if (plan.reaches(Reach::norms)) norms_.emplace(zero_);
    if (plan.reaches(Reach::matrix)) matrices_.emplace(plan);
    if (on_host_) reserve_on_host();
  }

  /// Without offloading the host does not wait to decide: a skipped step's kernels do nothing.
  void run(const kernels::StepState* step) {
    step_ = step;
    if (on_host_) {
      zero_.rank.stream().download(&step_on_host_, step, bytes_of<kernels::StepState>);
      zero_.rank.stream().synchronize();
      if (step_on_host_.skipped != 0) return;
      step_ = &step_on_host_;
    }
    const Range all{0, std::ssize(plan_.shards())};
    if (norms_) measure(all);
    if (!matrices_) stream(all, Stage::apply);
    for (std::size_t round = 0; matrices_ && round < matrices_->rounds(); ++round)
      update_with_whole_matrices(round);
    if (!on_host_) scratch_ = {};
  }

 private:
  using Shard = typename UpdatePlan<B>::Shard;
  using Window = typename UpdatePlan<B>::Window;
  using Piece = typename UpdatePlan<B>::Piece;

  enum class Stage : std::uint8_t { prepare, apply };

  // The arrays of a window, of which the rules' states come first.
  static constexpr std::size_t master = kernels::max_rule_states, gradient = master + 1,
                               weights = master + 2, direction = master + 3, arrays = master + 4;
  using Windows = std::array<Held, arrays>;

  /// What one stage does with a piece.
  struct Uses {
    bool runs, takes_gradient, takes_states, takes_direction;

    Uses(const Piece& piece, Stage stage)
        : runs(stage == Stage::apply || piece.rule->reach != Reach::elements),
          takes_gradient(runs && (stage == Stage::prepare || piece.rule->reach == Reach::elements)),
          takes_states(takes_gradient || (runs && piece.rule->reach == Reach::norms)),
          takes_direction(piece.rule->reach == Reach::matrix) {}
  };

  template <class Work>
  void on_own_stream(const Work& work) {
    if constexpr (!B::is_host) {
      if (on_host_) return work(zero_.host->stream());
    }
    work(zero_.rank.stream());
  }

  void reserve_on_host() {
    const ZeroOptions& options = zero_.options;
    const auto expect = [&](std::size_t array, bool moves, bool needs_scratch, Index count) {
      if (moves) conveyor_.expect_to_move(array);
      if (needs_scratch)
        scratch_[array] =
            zero_.host->allocate(count, DType::fp32, Use::buffers, array == arrays).buffer;
    };
    const Index most = plan_.largest_window();
    const bool on_disk = tier_of(options, Use::optimizer) == Tier::disk;
    for (std::size_t s = 0; s < to_size(plan_.rule().most_states()); ++s)
      expect(s, on_disk, options.state_dtype != DType::fp32, most);
    expect(master, on_disk, false, most);
    expect(gradient, tier_of(options, Use::gradients) != Tier::host,
           options.gradient_dtype != DType::fp32, most);
    expect(weights, true, false, most);
    expect(direction, matrices_.has_value(), norms_.has_value(), most);
    expect(arrays, false, norms_.has_value(), norms_ ? norms_->count() : 0);
  }

  /// Returns one window of fp32 scratch memory, for a converted array or for a direction whose norm
  /// alone is needed.
  float* scratch_for(std::size_t array) {
    if (!scratch_[array])
      scratch_[array] =
          allocate_cleared(zero_.rank, plan_.largest_window() * bytes_of<float>, Use::buffers);
    return scratch_[array].template data<float>();
  }
  float* norms() const { return scratch_[arrays].template data<float>(); }

  void measure(Range shards) {
    const Index bytes = norms_->count() * bytes_of<float>;
    const Buffer shared = zero_.rank.memory().allocate(bytes, Use::buffers);
    if (!on_host_) scratch_[arrays] = shared;
    on_own_stream([&](auto& own) { own.run(kernels::Clear{norms(), bytes}); });
    stream(shards, Stage::prepare);
    if (on_host_) zero_.rank.stream().upload(shared.data(), norms(), bytes);
    norms_->share(shared.data<float>());
    if (!on_host_) return;
    zero_.rank.stream().download(norms(), shared.data(), bytes);
    zero_.rank.stream().synchronize();
  }

  void update_with_whole_matrices(std::size_t round) {
    const Range shards = matrices_->shards_of(round);
    const auto is_matrix = [&](const Flat::Slot& slot) {
      return plan_.rule().rule_for(*slot.record).reach == Reach::matrix;
    };
    for (Index s = shards.begin; s < shards.end; ++s) {
      const Flat& flat = *plan_.shards()[to_size(s)].flat;
      if (std::ranges::any_of(flat.slots, is_matrix))
        directions_[flat.index] = zero_.allocate(flat.owned.size(), DType::fp32, Use::buffers);
    }
    stream(shards, Stage::prepare);
    matrices_->transform(round, directions_);
    stream(shards, Stage::apply);
    std::ranges::fill(directions_, Held{});
  }

  /// A flat's new weights travel to the other ranks while the next flat is updated.
  void stream(Range shards, Stage stage) {
    std::size_t turn = 0;
    bool is_requested = false;
    for (Index s = shards.begin; s < shards.end; ++s) {
      const Shard& shard = plan_.shards()[to_size(s)];
      for (const Window& window : shard.windows) {
        if (!is_requested) conveyor_.request(turn, load_of(shard, window, stage));
        is_requested = state_.offloads() && request_next(turn + 1, {s, shards.end}, window, stage);
        const Windows windows = conveyor_.receive(turn);
        on_own_stream([&](auto& own) {
          for (const Piece& piece : window.pieces)
            run_piece(own, piece, stage, windows, piece.range.begin - window.range.begin);
        });
        conveyor_.dispatch(turn++);
      }
      if (stage == Stage::apply) state_.storage().publish(*shard.flat);
    }
    conveyor_.drain();
  }

  /// `current` is in the first of `shards`. Returns whether any window follows it.
  bool request_next(std::size_t turn, Range shards, const Window& current, Stage stage) {
    for (Index s = shards.begin; s < shards.end; ++s) {
      const Shard& shard = plan_.shards()[to_size(s)];
      const Window* next = s == shards.begin ? &current + 1 : shard.windows.data();
      if (next == shard.windows.data() + shard.windows.size()) continue;
      conveyor_.request(turn, load_of(shard, *next, stage));
      return true;
    }
    return false;
  }

  typename Conveyor<B, arrays>::Load load_of(const Shard& shard, const Window& window,
                                             Stage stage) {
    typename Conveyor<B, arrays>::Load load;
    const Flat& flat = *shard.flat;
    const Range range = window.range;
    const auto take = [&](std::size_t array, const Held& whole, Index size, bool reads,
                          bool writes) {
      load[array] = {whole.from(range.begin), std::min(range.end, size) - range.begin, reads,
                     writes || load[array].writes};
    };
    const bool applies = stage == Stage::apply;
    for (const Piece& piece : window.pieces) {
      const Uses uses(piece, stage);
      if (uses.runs) take(master, state_.master(flat), range.end, true, applies);
      if (uses.takes_gradient)
        take(gradient, state_.storage().stored_gradients(flat), range.end, true, false);
      // The kernel also loads the direction that it overwrites.
      if (uses.takes_direction) take(direction, directions_[flat.index], range.end, true, !applies);
      for (std::size_t s = 0; uses.takes_states && s < to_size(piece.rule->states); ++s)
        take(s, shard.states[s], shard.state_sizes[s], true, uses.takes_gradient);
    }
    if (applies && state_.has_own_master(flat))
      take(weights, state_.storage().owned_weights(flat), range.end, false, true);
    return load;
  }

  /// `at` is the piece's start within the windows.
  template <class Stream>
  void run_piece(Stream& own, const Piece& piece, Stage stage, const Windows& windows, Index at) {
    const Uses uses(piece, stage);
    if (!uses.runs) return;
    const GroupUpdate<B>& rule = *piece.rule;
    const Index count = piece.range.size();
    const auto in_fp32 = [&](std::size_t array) {
      const Held& window = windows[array];
      if (window.dtype == DType::fp32) return window.floats(at);
      convert(own, scratch_for(array), DType::fp32, window.at(at), window.dtype, count);
      return scratch_for(array);
    };
    UpdateCall call{{windows[master].floats(at),
                     {},
                     uses.takes_gradient ? in_fp32(gradient) : nullptr,
                     count,
                     step_,
                     piece.rates.lr_multiplier,
                     piece.rates.weight_decay,
                     piece.rates.clip_set}};
    const std::size_t states = uses.takes_states ? to_size(rule.states) : 0;
    for (std::size_t s = 0; s < states; ++s) call.arrays.states[s] = in_fp32(s);
    if (uses.takes_direction) call.arrays.states[states] = windows[direction].floats(at);
    float* norm = rule.reach == Reach::norms ? norms() + norms_->place_of(*piece.record) : nullptr;
    const bool measures = norm != nullptr && stage == Stage::prepare;
    if (measures) call.arrays.states[states] = scratch_for(direction);
    call.squared_norms = norm;
    const Held& copy = windows[weights];
    // A skipped step's kernel writes nothing, but staged weights are still written back.
    if (copy && copy.dtype != DType::fp32 && (on_host_ || !zero_.options.offload_parameters)) {
      call.rounded = copy.at(at);
      call.dtype = copy.dtype;
    }

    const auto& pass = stage == Stage::apply ? rule.apply : rule.prepare;
    if constexpr (std::is_same_v<Stream, typename B::Stream>) {
      pass.on_device(own, call);
    } else {
      pass.on_host(own, call);
    }

    if (copy && call.rounded == nullptr)
      convert(own, copy.at(at), copy.dtype, call.arrays.master, DType::fp32, count);
    if (measures) {
      own.run(kernels::SquaredDistance<float>{norm, call.arrays.master, nullptr, count});
      own.run(kernels::SquaredDistance<float>{norm + 1, scratch_for(direction), nullptr, count});
    }
    for (std::size_t s = 0; s < states && uses.takes_gradient; ++s) {
      if (windows[s].dtype == DType::fp32) continue;
      own.run(kernels::RoundStochastically{{},
                                           windows[s].buffer.template data<BFloat16>() + at,
                                           scratch_for(s),
                                           count,
                                           piece.first,
                                           piece.record->shard_map(),
                                           hash_name(piece.record->name) + s,
                                           step_});
    }
  }

  const UpdatePlan<B>& plan_;
  ShardedState<B>& state_;
  ZeroSetup<B> zero_;
  bool on_host_;
  Conveyor<B, arrays> conveyor_;
  std::optional<TensorNorms<B>> norms_;
  std::optional<WholeMatrices<B>> matrices_;
  std::vector<Held> directions_;            // by flat, during a round
  std::array<Buffer, arrays + 1> scratch_;  // by array, and then the norms
  const kernels::StepState* step_ = nullptr;
  kernels::StepState step_on_host_{};
};

}  // namespace zeropar::detail
