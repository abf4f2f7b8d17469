#include "job.hpp"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <sstream>
#include <stdexcept>

#include "trainer_options.hpp"

#include "console.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
namespace zp = zeropar;
using zp::detail::concat;

constexpr Index default_steps = 100;

std::string demo_text() {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "share/zeropar/demo.txt";
}

std::vector<std::string> data_files(const ModelSource& model,
                                    const std::vector<std::string>& given) {
  const auto files = given.empty() ? std::vector<std::string>{demo_text()} : given;
  const auto text = std::find_if(files.begin(), files.end(), zp::TokenFiles::is_text);
  const char* name = model.folder.empty() ? nullptr : tokenizer_in(model.folder);
  if (text != files.end() && name != nullptr) {
    throw std::runtime_error(concat(*text, " would be read as one token per byte, but ",
                                    model.folder, " has its own tokenizer (", name,
                                    "); tokenize the text with it, as zeropar-tokens "
                                    "(examples/make_tokens.py) does, and pass the .bin file"));
  }
  return files;
}

void refuse_to_overwrite_inputs(const Job& job) {
  const Flags& flags = job.flags;
  std::vector<std::string> inputs;
  if (job.data.corpus) inputs = job.data.corpus->files().paths();
  if (job.held_out) std::ranges::copy(job.held_out->files().paths(), std::back_inserter(inputs));
  if (!flags.config.empty()) inputs.push_back(flags.config);
  for (const auto& tensor : flags.tensors) inputs.push_back(tensor.second);
  for (const std::string& folder :
       {job.model.folder, job.teacher ? job.teacher->folder : "", flags.adapter}) {
    if (!fs::is_directory(folder)) continue;
    if (std::error_code absent;
        folder != job.model.folder && fs::equivalent(folder, flags.outputs.export_to, absent))
      throw std::runtime_error(concat("--export would overwrite the input ", folder));
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const fs::path& path = entry.path();
      if (path.extension() == ".safetensors" || path.extension() == ".json") inputs.push_back(path);
    }
  }
  for (const std::string& input : inputs) {
    for (const auto& [flag, output] :
         {std::pair{"--metrics", &flags.outputs.metrics}, {"--trace", &flags.trace}}) {
      if (std::error_code absent; fs::equivalent(input, *output, absent))
        throw std::runtime_error(concat(flag, " would overwrite the input ", input));
    }
  }
}

/// The steps that a checkpoint has behind it may have had another batch size.
zp::RunPosition first_position(const zp::TrainerOptions& options) {
  if (options.resume_from.empty()) return {};
  const zp::RunPosition saved = zp::find_position(options.resume_from).value_or(zp::RunPosition{});
  const Index samples = options.start_sample.value_or(options.reset_data ? 0 : saved.samples);
  return {std::min(saved.step, zp::SampleOrder::endless),
          std::min(samples, zp::SampleOrder::endless)};
}

/// The step at which the data's epochs end.
Index steps_of_epochs(const Job& job, Index batch) {
  if (!job.flags.epochs) return zp::SampleOrder::endless;
  const zp::RunPosition start = first_position(job.training);
  const zp::SampleOrder order(job.data.size(), batch, job.loading.last_batch, std::nullopt);
  return start.step + order.steps_until(*job.flags.epochs, start.samples);
}

std::string model_stamps(const std::string& folder) {
  std::string stamps;
  if (!fs::is_directory(folder)) return stamps;
  for (const std::string& name : zp::detail::names_in(folder)) {
    if (zp::detail::is_model_file(name))
      stamps += zp::detail::file_stamp(concat(folder, "/", name));
  }
  return stamps.empty() ? stamps : zp::detail::checksum(stamps.data(), std::ssize(stamps));
}

void make_absolute(std::string& path) {
  if (!path.empty()) path = fs::absolute(path).lexically_normal();
}

}  // namespace

void Job::open_data() {
  for (const auto& [flag, files] :
       {std::pair{"--data", &flags.data}, {"--eval-data", &flags.eval_data}}) {
    for (const std::string& file : *files) {
      if (flags.names(flag) || fs::exists(file)) continue;
      throw std::runtime_error(
          concat("the run's ", file, " is gone; name its new place with ", flag));
    }
  }
  const auto open = [&](const std::vector<std::string>& paths) {
    if (flags.dpo && paths.empty())
      throw std::runtime_error("--dpo requires --data with chosen and rejected answers");
    auto files = std::make_shared<zp::TokenFiles>(
        flags.dpo ? zp::TokenFiles::of_preferences(paths, model.vocabulary)
                  : zp::TokenFiles(data_files(model, paths), model.vocabulary));
    // The training data decides for the validation data too.
    if (!flags.packing) flags.packing = packing_for(*files);
    return files;
  };
  if (flags.steps != 0 || !flags.data.empty() || flags.eval_split > 0.0) {
    const auto files = open(flags.data);
    const bool splits = flags.eval_split > 0.0;
    data.corpus.emplace(files, flags, splits ? Portion::training : Portion::all,
                        zp::LastSample::drop);
    if (splits) held_out.emplace(files, flags, Portion::held_out, zp::LastSample::drop);
  }
  data.made_up.x = data.made_up.y = data.made_up.ends = zp::HostTensor<zp::Token>({flags.seq});
  if (!flags.eval_data.empty()) {
    // Attention that is not causal would see the padding.
    const auto* gpt = std::get_if<zp::GptConfig>(&model.config);
    held_out.emplace(open(flags.eval_data), flags, Portion::all,
                     gpt == nullptr || gpt->causal ? zp::LastSample::pad : zp::LastSample::drop);
  }
  if (flags.names("--long-examples") && flags.packing == Packing::stream)
    throw std::runtime_error("--long-examples requires --packing documents (see --help)");
  if (flags.names("--eod") && flags.packing == Packing::documents)
    warnings.emplace_back("--eod is not needed, because packing keeps the examples apart");
}

void Job::check_export() {
  const Outputs& outputs = flags.outputs;
  exporting = {.dtype = outputs.export_dtype,
               .source_folder = model.folder,
               .prefix = model.prefix,
               .overwrite = flags.overwrite};
  if (!exports()) return;
  // The consent also holds for a resume, as long as it is the same model that would be replaced.
  const std::string present = model_stamps(outputs.export_to);
  exporting.overwrite = flags.overwrite || (!present.empty() && present == outputs.replaces);
  flags.outputs.replaces = exporting.overwrite ? present : "";
  if (!model.folder.empty() && !fs::exists(fs::path(model.folder) / "config.json")) {
    if (flags.model.has_tokenizer || exports_adapter()) {
      throw std::runtime_error(concat("the export needs the folder that the run started from, but ",
                                      model.folder, " is gone; name its new place with --model"));
    }
    exporting.source_folder.clear();
  }
  if (outputs.export_merged && !flags.layout.lora)
    throw std::runtime_error("--export-merged needs --lora or --adapter");
  if (exports_adapter() && flags.from_scratch) {
    throw std::runtime_error(concat("an adapter of random weights does not fit ", model.folder,
                                    "; export the whole model with --export-merged"));
  }
  zp::check_model_export(model.config, outputs.export_to, exporting);
}

/// What was left to a default is written out, since another machine or version may have another.
void Job::describe(const std::optional<Run>& earlier) {
  names_another_model = earlier && model.described(flags.model).name != earlier->model.name;
  names_another_teacher =
      earlier && teacher && teacher->described(flags.teacher).name != earlier->teacher.name;
  names_another_seed = earlier && flags.seed != earlier->seed;
  if (earlier && flags.steps == 0) {
    training.saving.description = to_texts(*earlier);
    return;
  }
  Run run = flags;
  run.model = model.described(flags.model);
  if (teacher) run.teacher = teacher->described(flags.teacher);
  run.last_batch = loading.last_batch;
  run.mesh = settings.mesh;
  run.settings = settings.values;
  run.decay_follows_length = settings.decay_follows_length;
  std::erase_if(run.settings, [](const auto& entry) {
    return entry.first.starts_with("tensorboard.") || entry.first == "tensor_parallel.autotp_size";
  });
  run.last_step = std::min(flags.steps.value_or(zp::SampleOrder::endless),
                           steps_of_epochs(*this, settings.global_batch));
  if (const std::optional<Index> end = settings.inherited_decay_end;
      end && earlier && earlier->last_step <= *end && *end < run.last_step) {
    throw std::runtime_error(concat("the run's schedule ends at step ", *end, ", before step ",
                                    run.last_step, "; say where it is to end, as in -o ",
                                    "scheduler.params.total_num_steps=", run.last_step));
  }
  Outputs& outputs = run.outputs;
  outputs.tensorboard = training.tensorboard;
  for (std::string* path : {&outputs.save, &outputs.copy_to, &outputs.metrics, &outputs.tensorboard,
                            &outputs.export_to})
    make_absolute(*path);
  for (std::string& path : run.data) make_absolute(path);
  for (std::string& path : run.eval_data) make_absolute(path);
  training.saving.description = to_texts(run);
  if (earlier) notices = changes(*earlier, run);
  if (!training.resume_from.empty() && !earlier) {
    notices.push_back(
        concat("the checkpoint does not describe its run, so all settings are this "
               "command's; the rate is ",
               run.settings.at("optimizer.params.lr")));
  }
  if (!training.resume_from.empty() && (!flags.tensors.empty() || !flags.adapter.empty()))
    notices.emplace_back("the checkpoint's weights take the place of --tensor's and --adapter's");
  if (!training.resume_from.empty() && outputs.save.empty() && !exports() && flags.steps != 0)
    notices.emplace_back("with neither --save nor --export, the new weights will not be kept");
}

Job::Job(const Resumption& requested, zp::DType precision) : Design(requested.flags) {
  if (!flags.epochs) flags.steps = flags.steps.value_or(default_steps);
  spread_over_processes(flags);
  training = trainer_options(flags);
  open_data();
  loading.last_batch =
      flags.last_batch.value_or(flags.epochs ? zp::LastBatch::keep : zp::LastBatch::fill);
  if (!flags.no_shuffle) loading.shuffle_seed = flags.seed;
  zp::deepspeed::Caller known = caller(precision);
  known.total_steps = flags.steps;
  if (flags.epochs)
    known.steps_of_data = [&](Index batch) { return steps_of_epochs(*this, batch); };
  settings = resolve_settings(flags, known);
  for (const zp::deepspeed::Warning& warning : settings.warnings)
    warnings.push_back(warning.message);
  if (first_process_runs_all(flags)) settings.mesh.require_size(flags.launcher()->size);
  settings.options.awaits_weights = true;
  loading.global_batch = settings.global_batch;
  training.steps_per_print = settings.steps_per_print;
  if (!flags.names("--tensorboard") && !settings.tensorboard.empty())
    training.tensorboard = settings.tensorboard;

  if (flags.generation && !model.weights && flags.resume.empty() &&
      !flags.names("--from-scratch")) {
    throw std::runtime_error(
        "--generate would answer from random weights; name a --model that has "
        "weights or a checkpoint to --resume, or add --from-scratch");
  }
  refuse_to_overwrite_inputs(*this);
  check_export();
  describe(requested.earlier);
  if (data.corpus || held_out) {
    model.check_length(flags.seq, warnings);
    if (teacher) teacher->check_length(flags.seq, warnings);
  }
  if (teacher && !teacher->weights && flags.resume.empty())
    warnings.push_back(
        concat("the teacher ", flags.teacher.name, " has no weights, so it is random"));
  zp::detail::SequenceSplit{settings.mesh, 0, flags.layout.context}.require_length(flags.seq);
  constexpr Index max_tokens_per_rank = Index{1} << 28;
  if (settings.global_batch / settings.mesh.dp > max_tokens_per_rank / flags.seq) {
    throw std::runtime_error(concat("--micro-batch ", settings.micro_batch, " x --accum ",
                                    *settings.options.micro_batches, " x --seq ", flags.seq,
                                    " exceeds the limit of ", max_tokens_per_rank,
                                    " tokens per rank and step"));
  }
}

std::vector<zp::Token> Job::prompt_in(const std::string& line) const {
  std::vector<zp::Token> ids;
  std::istringstream words(line);
  for (std::string word; words >> word;) {
    zp::Token id = -1;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, id).ptr != end || id < 0 || id >= model.vocabulary) {
      throw std::runtime_error(concat("--generate reads token ids below ", model.vocabulary,
                                      ", but got \"", word.substr(0, 40), '"'));
    }
    ids.push_back(id);
  }
  return ids;
}

void Job::print_summary(const std::deque<zp::ParameterRecord>& parameters,
                        const std::string& device, Index state_bytes) const {
  const zp::ZeroOptions& zero = settings.options.zero;
  Index count = 0;
  Index trained = 0;
  for (const zp::ParameterRecord& record : parameters) {
    count +=
        !record.is_reference && record.name.starts_with(model.prefix) ? record.shape.elements() : 0;
    trained += record.trainable ? record.shape.elements() : 0;
  }
  const char* origin = !flags.resume.empty() ? "resumed" : model.weights ? "loaded" : "random";
  const zp::OffloadPaths& paths = zero.offload_paths;
  const std::string folder = std::max({paths.optimizer, paths.parameters, paths.gradients});
  const std::string offload = concat(zp::detail::offloads(zero) ? " with offload" : "",
                                     folder.empty() ? "" : " to ", folder);
  const std::string summary =
      concat(model.family(), " of ", count, " parameters, ",
             flags.layout.lora ? concat(trained, " of them trainable, ") : "", origin,
             teacher ? ", with a teacher" : "", flags.dpo ? ", with DPO" : "", ", in ",
             settings.products, settings.products != settings.compute ? " over fp32 weights" : "",
             settings.options.fp8 ? " with FP8 products" : "", " on ", device, "\nmesh ",
             settings.mesh, ", ZeRO-", *settings.options.zero_stage, offload,
             zero.state_dtype == zp::DType::bf16 ? ", moments in bf16" : "", ", ",
             state_bytes >> 20, " MiB of state per rank; ",
             data.corpus ? data.corpus->files().size() : 0, " tokens of data, ",
             counted(settings.global_batch, "sample"), " of ", flags.seq, " tokens per step\n");
  std::fputs(summary.c_str(), stdout);
  for (const auto& [use, corpus] :
       {std::pair{"training", &data.corpus}, {"validation", &held_out}}) {
    if (*corpus && flags.packing == Packing::documents)
      std::puts(concat(use, " on ", (*corpus)->summary()).c_str());
  }
  for (const std::string& notice : notices) std::puts(notice.c_str());
}

}  // namespace train
