#include "run.hpp"

#include <boost/describe.hpp>
#include <boost/mp11/algorithm.hpp>
#include <charconv>
#include <type_traits>

// Checkpoints store these names, so a name that changes needs a migration.

namespace zeropar {

BOOST_DESCRIBE_ENUM(AttentionKernels, automatic, cudnn, builtin)
BOOST_DESCRIBE_ENUM(Axis, dp, tp, pp, cp)
BOOST_DESCRIBE_ENUM(ContextMode, ring, all_to_all)
BOOST_DESCRIBE_ENUM(DType, fp32, bf16, fp16)
BOOST_DESCRIBE_ENUM(LastBatch, keep, drop, fill)
BOOST_DESCRIBE_ENUM(LongExample, refuse, truncate, skip)
BOOST_DESCRIBE_ENUM(Region, none, core_attn, full_attn, full)
BOOST_DESCRIBE_ENUM(ScheduleKind, gpipe, one_f_one_b, interleaved, zero_bubble)
BOOST_DESCRIBE_ENUM(TrainedBiases, none, adapted, all)
BOOST_DESCRIBE_ENUM(Tying, weight, adapter, none)

BOOST_DESCRIBE_STRUCT(DistillationOptions, (),
                      (labels, kl, hidden, attention, temperature, teacher_layers))
BOOST_DESCRIBE_STRUCT(DpoOptions, (), (beta))
BOOST_DESCRIBE_STRUCT(LoraOptions, (),
                      (rank, alpha, dropout, targets, trainable, biases, rank_stabilized,
                       up_lr_multiplier, pissa, quick, mixer, mora, up_bias, tying))
BOOST_DESCRIBE_STRUCT(Mesh, (), (dp, tp, pp, cp, ep, order))
// Of these three, only what flags set directly.
BOOST_DESCRIBE_STRUCT(PipelineOptions, (), (schedule, chunks_per_stage))
BOOST_DESCRIBE_STRUCT(RecomputeOptions, (), (region))
BOOST_DESCRIBE_STRUCT(EngineOptions, (), (pipeline, context, recompute, lora))

}  // namespace zeropar

namespace train {

BOOST_DESCRIBE_ENUM(Packing, documents, stream)
BOOST_DESCRIBE_STRUCT(ModelName, (), (name, config, has_tokenizer))
BOOST_DESCRIBE_STRUCT(Cadence, (), (steps, epochs, interval, foreground))
BOOST_DESCRIBE_STRUCT(Outputs, (),
                      (save, copy_to, keep, metrics, tensorboard, export_to, export_merged,
                       export_dtype, replaces))
BOOST_DESCRIBE_STRUCT(Machine, (), (backend, share_device, capture, attention))
BOOST_DESCRIBE_STRUCT(Run, (),
                      (model, teacher, from_scratch, experts, dropout, attention_dropout, eod,
                       distill, dpo, label_smoothing, z_loss, data, seq, packing, long_examples,
                       steps, epochs, seed, no_shuffle, last_batch, eval_data, eval_split,
                       eval_every, eval_every_epochs, eval_batches, settings, decay_follows_length,
                       decay_all, max_skipped, mesh, sequence_parallel, layout, split_after, exempt,
                       machine, saves, outputs, last_step))

namespace {

namespace describe = boost::describe;
using zeropar::detail::concat;

template <class T>
concept Described = describe::has_describe_members<T>::value;
template <class T>
concept Optional = requires(T value) { value.has_value(); };
template <class T>
concept List = requires(T value) { value.data(); } && !std::is_same_v<T, std::string>;

template <class T, class Visit>
void for_members(T& value, const std::string& name, const Visit& visit) {
  using Members = describe::describe_members<std::remove_const_t<T>, describe::mod_public>;
  boost::mp11::mp_for_each<Members>([&](auto member) {
    visit(concat(name, name.empty() ? "" : ".", member.name), value.*member.pointer);
  });
}

/// An optional that is empty has no text, and a list has one for each index.
template <class T>
void write_texts(Texts& texts, const std::string& name, const T& value) {
  if constexpr (Described<T>) {
    for_members(value, name,
                [&](const auto& key, const auto& member) { write_texts(texts, key, member); });
  } else if constexpr (Optional<T>) {
    if (value) write_texts(texts, name, *value);
  } else if constexpr (List<T>) {
    for (std::size_t i = 0; i < value.size(); ++i)
      write_texts(texts, concat(name, ".", i), value[i]);
  } else if constexpr (std::is_same_v<T, Texts>) {
    for (const auto& [key, text] : value) texts[concat(name, ".", key)] = text;
  } else if constexpr (std::is_enum_v<T>) {
    texts[name] = describe::enum_to_string(value, "");
  } else if constexpr (std::is_same_v<T, bool>) {
    texts[name] = value ? "true" : "false";
  } else if constexpr (std::is_same_v<T, std::chrono::milliseconds>) {
    texts[name] = concat(value.count());
  } else {
    texts[name] = concat(value);
  }
}

template <class T>
bool parse_text(const std::string& text, T& value) {
  if constexpr (std::is_enum_v<T>) {
    return describe::enum_from_string(text.c_str(), value);
  } else if constexpr (std::is_same_v<T, bool>) {
    value = text == "true";
    return value || text == "false";
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = text;
    return true;
  } else if constexpr (std::is_same_v<T, std::chrono::milliseconds>) {
    Index count = 0;
    const bool valid = parse_text(text, count);
    value = T(count);
    return valid;
  } else {
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    return error == std::errc() && stop == end && value >= 0;
  }
}

struct TextReader {
  const Texts& texts;
  const std::string& origin;

  bool has(const std::string& name) const {
    const auto member = texts.lower_bound(name + ".");
    return texts.contains(name) || (member != texts.end() && member->first.starts_with(name + "."));
  }

  template <class T>
  void read(const std::string& name, T& value) const {
    if (!name.empty() && !has(name)) return;
    if constexpr (Described<T>) {
      for_members(value, name, [this](const auto& key, auto& member) { this->read(key, member); });
    } else if constexpr (Optional<T>) {
      read(name, value.emplace());
    } else if constexpr (List<T>) {
      if constexpr (requires { value.emplace_back(); }) {
        while (has(concat(name, ".", value.size()))) value.emplace_back();
      }
      for (std::size_t i = 0; i < value.size(); ++i) read(concat(name, ".", i), value[i]);
    } else if constexpr (std::is_same_v<T, Texts>) {
      for (const auto& [key, text] : texts) {
        if (key.starts_with(name + ".")) value[key.substr(name.size() + 1)] = text;
      }
    } else {
      zeropar::detail::require(texts.contains(name) && parse_text(texts.at(name), value), origin,
                               " describes a run whose ", name, " this version cannot read");
    }
  }
};

}  // namespace

Texts to_texts(const Run& run) {
  Texts texts;
  write_texts(texts, "", run);
  return texts;
}

Run from_texts(const Texts& texts, const std::string& origin) {
  Run run;
  TextReader{texts, origin}.read("", run);
  zeropar::detail::require(run.seq > 0, origin, " describes a run whose seq is 0");
  return run;
}

}  // namespace train
