#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "zeropar/nn/blocks.hpp"
#include "zeropar/nn/frozen.hpp"
#include "zeropar/nn/linear.hpp"
#include "zeropar/ops/cross_entropy.hpp"
#include "zeropar/ops/experts.hpp"
#include "zeropar/ops/kl_divergence.hpp"
#include "zeropar/ops/score_distance.hpp"

namespace zeropar {

/// The coefficients of the distillation losses; 0 leaves a loss out. `labels` is the student's
/// cross-entropy, and `kl` its KL divergence from the teacher.
struct DistillationOptions {
  float labels = 1.0F;
  float kl = 1.0F;
  /// These two losses are mean squared errors, summed over layers. `hidden` compares the hidden
  /// states, including the embeddings, after a learned projection to the teacher's width.
  /// `attention` compares the attention scores.
  float hidden = 0.0F;
  float attention = 0.0F;
  float temperature = 1.0F;  // of `kl`
  /// For each student layer, the teacher layer that it learns from, counted from 0. By default, the
  /// teacher's layers are split evenly among the student's, and each takes the last of its group.
  std::vector<Index> teacher_layers{};
  bool accuracy = false;  // reports the student's accuracy, as in `CrossEntropyOptions`
};

/// A model that holds a student and a frozen teacher, under the scopes `student` and `teacher`.
/// They may differ in width and depth.
///
/// Each must map tokens to logits of the same placement, be built on `Blocks`, and have a config
/// with `vocabulary`, `hidden` and `heads`. Throws if the vocabularies differ, or if the layers or
/// heads cannot be paired.
template <class Student, class Teacher>
class Distillation {
 public:
  template <class StudentConfig, class TeacherConfig>
  Distillation(const Scope& s, const DistillationOptions& options, const StudentConfig& of_student,
               const TeacherConfig& of_teacher)
      : options_(checked(options, of_student, of_teacher)),
        first_block_(s.blocks_so_far()),
        teacher_(s / "teacher", of_teacher),
        teacher_layers_(s.blocks_so_far() - first_block_),
        student_start_(s),
        student_(s / "student", of_student) {
    pair_layers(s.blocks_so_far() - first_block_ - teacher_layers_);
    if (options.hidden > 0.0F) {
      projection_ =
          (s / "projection")
              .parameter("weight", {of_teacher.hidden, of_student.hidden}, Init::normal(0.02F));
      projection_bias_ =
          (s / "projection").parameter("bias", {of_teacher.hidden}, Init::constant(0.0F));
    }
    std::string settings =
        detail::concat(options.labels, " ", options.kl, " ", options.hidden, " ", options.attention,
                       " at ", options.temperature, ", layers");
    for (const Index layer : options_.teacher_layers) settings += detail::concat(" ", layer);
    s.compare_across_ranks("distillation", settings, Setting::training);
  }

  const Frozen<Teacher>& teacher() const { return teacher_; }
  const Student& student() const { return student_; }

  /// Returns the student's logits.
  auto operator()(const auto& tokens, const auto&... packed) const {
    // A pipeline may be cut among the teacher's layers, which do not run here.
    student_start_.enter(tokens.context());
    return student_(tokens, packed...);
  }

  /// Returns the weighted sum of the losses, and reports each as a statistic: "labels", "kl",
  /// "hidden" and "attention". An optional `Documents` argument is passed to both models.
  template <Backend B, Real T>
  Loss loss(const Ids<B, T>& tokens, const Ids<B, T>& all_labels, const auto&... packed) const {
    const Ids<B, T> labels = scored(all_labels, tokens);
    const DistillationOptions& o = options_;
    Observer<B, T> taught(tokens, teacher_watch_);
    Observer<B, T> learnt(tokens, student_watch_);
    std::optional<decltype(teacher_(tokens, packed...))> targets;
    if (o.kl + o.hidden + o.attention > 0.0F)
      targets = taught.run([&] { return teacher_(tokens, packed...); });
    const auto logits = learnt.run([&] { return (*this)(tokens, packed...); });

    std::optional<Loss> total;
    const auto add = [&](const char* name, float weight, const Loss& part) {
      total = (total ? *total + (weight * part) : weight * part).with(name, part);
    };
    add("labels", o.labels, cross_entropy(logits, labels, {.accuracy = o.accuracy}));
    if (o.kl > 0.0F) add("kl", o.kl, kl_divergence(logits, *targets, labels, o.temperature));
    if (o.hidden > 0.0F) add("hidden", o.hidden, hidden_loss(learnt, taught));
    if (o.attention > 0.0F) add("attention", o.attention, attention_loss(learnt, taught));
    return with_balance(*total, tokens);
  }

 private:
  template <class StudentConfig, class TeacherConfig>
  static DistillationOptions checked(const DistillationOptions& o, const StudentConfig& student,
                                     const TeacherConfig& teacher) {
    detail::require(teacher.vocabulary == student.vocabulary, "the teacher has a vocabulary of ",
                    teacher.vocabulary, ", but the student one of ", student.vocabulary);
    detail::require(o.attention == 0.0F || teacher.heads == student.heads,
                    "the attention loss pairs heads, but the teacher has ", teacher.heads,
                    " and the student ", student.heads);
    const float all = o.labels + o.kl + o.hidden + o.attention;
    detail::require(std::min({o.labels, o.kl, o.hidden, o.attention}) >= 0.0F && all > 0.0F &&
                        o.temperature > 0.0F && std::isfinite(all + o.temperature),
                    "DistillationOptions: no weight may be negative, one must be positive, and so "
                    "must the temperature");
    return o;
  }

  template <Backend B, Real T>
  Ids<B, T> scored(const Ids<B, T>& labels, [[maybe_unused]] const Ids<B, T>& tokens) const {
    if constexpr (requires { student_.config.unscored_id; }) {
      return ignore_where(labels, tokens, student_.config.unscored_id);
    } else {
      return labels;
    }
  }

  void pair_layers(Index student_layers) {
    std::vector<Index>& pairs = options_.teacher_layers;
    if (options_.hidden + options_.attention == 0.0F && pairs.empty()) return;
    detail::require(student_layers > 0 && teacher_layers_ > 0,
                    "losses on hidden states and attention need layers in Blocks in both models");
    for (Index i = pairs.empty() ? 0 : student_layers; i < student_layers; ++i)
      pairs.push_back(std::max<Index>(0, ((i + 1) * teacher_layers_ / student_layers) - 1));
    detail::require(std::ssize(pairs) == student_layers, "the student has ", student_layers,
                    " layers, but ", pairs.size(), " of the teacher's are named for them");
    if (options_.hidden > 0.0F) student_watch_.states = teacher_watch_.states = {0};
    for (Index i = 0; i < student_layers; ++i) {
      const Index paired = pairs[detail::to_size(i)];
      detail::require(paired >= 0 && paired < teacher_layers_, "the teacher has layers 0 to ",
                      teacher_layers_ - 1, ", and no layer ", paired);
      if (options_.hidden > 0.0F) {
        student_watch_.states.push_back(i + 1);
        teacher_watch_.states.push_back(paired + 1);
      }
      if (options_.attention > 0.0F) {
        student_watch_.attentions.push_back(i);
        teacher_watch_.attentions.push_back(paired);
      }
    }
  }

  template <Backend B, Real T>
  Loss hidden_loss(const Observer<B, T>& learnt, const Observer<B, T>& taught) const {
    std::optional<Scalar<B, Partial>> total;
    Index elements = 0;
    for (std::size_t i = 0; i < student_watch_.states.size(); ++i) {
      const auto target = taught.state(teacher_watch_.states[i]);
      const auto own = learnt.state(student_watch_.states[i]);
      const auto distance =
          squared_distance(add_bias(linear(own, projection_), projection_bias_), target);
      total = total ? *total + distance : distance;
      elements = target.shape().elements();
    }
    return sum_loss(redistribute<Replicate>(*total), static_cast<float>(elements));
  }

  template <Backend B, Real T>
  Loss attention_loss(const Observer<B, T>& learnt, const Observer<B, T>& taught) const {
    std::optional<Scalar<B, Partial>> total;
    Index scores = 0;
    for (std::size_t i = 0; i < student_watch_.attentions.size(); ++i) {
      const AttentionInputs<B, T> own = learnt.attention(student_watch_.attentions[i]);
      const auto distance = score_distance(own, taught.attention(teacher_watch_.attentions[i]));
      total = total ? *total + distance : distance;
      scores = own.queries.shape().elements() / own.head_size * own.queries.shape()[seq];
    }
    return sum_loss(redistribute<Replicate>(*total), static_cast<float>(scores));
  }

  DistillationOptions options_;
  Index first_block_;
  Frozen<Teacher> teacher_;
  Index teacher_layers_;
  Bookmark student_start_;
  Student student_;
  Parameter projection_, projection_bias_;
  WatchList teacher_watch_, student_watch_;
};

}  // namespace zeropar
