#include "job.hpp"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <stdexcept>

#include "settings.hpp"
#include "trainer_options.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
namespace zp = zeropar;
using zp::detail::concat;

std::vector<std::string> data_files(const ModelSource& model,
                                    const std::vector<std::string>& given) {
  const auto files = given.empty() ? std::vector<std::string>{ZEROPAR_DEMO_TEXT} : given;
  const auto text = std::find_if(files.begin(), files.end(), zp::TokenFiles::is_text);
  const char* name = model.folder.empty() ? nullptr : tokenizer_in(model.folder);
  if (text != files.end() && name != nullptr) {
    throw std::runtime_error(concat(
        *text, " would be read as one token per byte, but ", model.folder,
        " has its own tokenizer (", name,
        "); tokenize the text with it, as examples/make_tokens.py does, and pass the .bin file"));
  }
  return files;
}

void refuse_to_overwrite_inputs(const Job& job) {
  const Flags& flags = job.flags;
  std::vector<std::string> inputs = job.data.files.paths();
  if (job.held_out) std::ranges::copy(job.held_out->files.paths(), std::back_inserter(inputs));
  if (!flags.config.empty()) inputs.push_back(flags.config);
  for (const auto& tensor : flags.tensors) inputs.push_back(tensor.second);
  for (const std::string& folder :
       {job.model.folder, job.teacher ? job.teacher->folder : "", flags.adapter}) {
    if (folder.empty()) continue;
    if (std::error_code absent;
        folder != job.model.folder && fs::equivalent(folder, flags.export_to, absent))
      throw std::runtime_error(concat("--export would overwrite the input ", folder));
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const fs::path& path = entry.path();
      if (path.extension() == ".safetensors" || path.extension() == ".json") inputs.push_back(path);
    }
  }
  for (const std::string& input : inputs) {
    for (const auto& [flag, output] :
         {std::pair{"--metrics", &flags.metrics}, {"--trace", &flags.trace}}) {
      if (std::error_code absent; fs::equivalent(input, *output, absent))
        throw std::runtime_error(concat(flag, " would overwrite the input ", input));
    }
  }
}

zp::LastBatch last_batch(const Flags& flags) {
  return flags.last_batch.value_or(flags.epochs ? zp::LastBatch::keep : zp::LastBatch::fill);
}

/// The steps that a checkpoint has behind it may have had another batch size.
zp::RunPosition first_position(const zp::TrainerOptions& options) {
  if (options.resume_from.empty() || options.restore == zp::Restore::weights) return {};
  const zp::RunPosition saved = zp::find_position(options.resume_from).value_or(zp::RunPosition{});
  return {std::min(saved.step, zp::SampleOrder::endless),
          options.reset_data ? 0 : std::min(saved.samples, zp::SampleOrder::endless)};
}

zp::deepspeed::Caller caller_of(const Job& job, zp::DType precision) {
  const Flags& flags = job.flags;
  zp::deepspeed::Caller caller = job.caller(precision);
  caller.total_steps = job.training.steps;
  if (flags.epochs) {
    caller.steps_of_data = [&](Index batch) {
      const zp::RunPosition start = first_position(job.training);
      const zp::SampleOrder order(job.data.samples.size(), batch, last_batch(flags), std::nullopt);
      return start.step + order.steps_until(*flags.epochs, start.samples);
    };
  }
  return caller;
}

}  // namespace

Job::Job(const Flags& requested, zp::DType precision)
    : Design(requested),
      data(data_files(model, flags.data), model.vocabulary, flags.seq, zp::LastSample::drop),
      training(trainer_options(flags)),
      exporting{
          .dtype = flags.export_dtype, .source_folder = model.folder, .prefix = model.prefix} {
  if (!flags.eval_data.empty())
    held_out.emplace(data_files(model, flags.eval_data), model.vocabulary, flags.seq,
                     zp::LastSample::pad);
  settings = resolve_settings(flags, caller_of(*this, precision));
  for (const zp::deepspeed::Warning& warning : settings.warnings)
    warnings.push_back(warning.message);
  loading = {settings.global_batch, flags.no_shuffle ? std::nullopt : std::optional(flags.seed),
             last_batch(flags)};
  training.steps_per_print = settings.steps_per_print;
  if (training.tensorboard.empty()) training.tensorboard = settings.tensorboard;

  refuse_to_overwrite_inputs(*this);
  if (!flags.export_to.empty()) zp::check_model_export(model.config, flags.export_to, exporting);
  if (flags.export_merged && !flags.layout.lora)
    throw std::runtime_error("--export-merged needs --lora or --adapter");
  model.check_length(flags.seq, warnings);
  if (teacher) teacher->check_length(flags.seq, warnings);
  if (teacher && !teacher->weights && training.resume_from.empty())
    warnings.push_back(concat("the teacher ", flags.teacher, " has no weights, so it is random"));
  zp::detail::SequenceSplit{settings.mesh, 0, flags.layout.context}.require_length(flags.seq);
  constexpr Index max_tokens_per_rank = Index{1} << 28;
  if (settings.global_batch / settings.mesh.dp > max_tokens_per_rank / flags.seq) {
    throw std::runtime_error(concat("--micro-batch ", settings.micro_batch, " x --accum ",
                                    *settings.options.micro_batches, " x --seq ", flags.seq,
                                    " exceeds the limit of ", max_tokens_per_rank,
                                    " tokens per rank and step"));
  }
}

zp::LaunchOptions Job::launch_options() const {
  return {.threads = flags.threads,
          .deadline = std::chrono::seconds(flags.deadline),
          .share_device = flags.share_device,
          .rendezvous = flags.rendezvous,
          .attention = flags.attention};
}

void Job::print_summary(const std::deque<zp::ParameterRecord>& parameters,
                        const std::string& device, Index state_bytes) const {
  const zp::ZeroOptions& zero = settings.options.zero;
  Index count = 0;
  Index trained = 0;
  for (const zp::ParameterRecord& record : parameters) {
    count += record.name.starts_with(model.prefix) ? record.shape.elements() : 0;
    trained += record.trainable ? record.shape.elements() : 0;
  }
  const char* origin = !training.resume_from.empty() ? "resumed"
                       : model.weights               ? "loaded"
                                                     : "random";
  const std::string summary =
      concat(model.family(), " of ", count, " parameters, ",
             flags.layout.lora ? concat(trained, " of them trained, ") : "", origin,
             teacher ? ", with a teacher" : "", ", in ", settings.products,
             settings.products != settings.compute ? " over fp32 weights" : "", " on ", device,
             "\nmesh ", settings.mesh, ", ZeRO-", *settings.options.zero_stage,
             zero.offload_optimizer || zero.offload_parameters ? " with offload" : "", ", ",
             state_bytes >> 20, " MiB of state per rank; ", data.files.size(), " tokens of data, ",
             settings.global_batch, " x ", flags.seq, " per step\n");
  std::fputs(summary.c_str(), stdout);
}

}  // namespace train
