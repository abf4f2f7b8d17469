#pragma once

#include <string>
#include <variant>

#include "zeropar/huggingface/gpt_config_json.hpp"
#include "zeropar/huggingface/llama_config_json.hpp"

namespace zeropar {

/// The config of any model that can be imported from, and exported to, a Hugging Face folder.
using ModelConfig = std::variant<LlamaConfig, GptConfig>;

namespace detail {

/// `origin` names the text in errors.
inline ModelConfig model_config_of(const boost::json::object& object, const std::string& origin) {
  const JsonView json(object, origin);
  const std::string type = llama_type(json);
  if (type == "gpt2" || type == "gpt" || type == "pangu")
    return resolved_in(origin, read_gpt_settings(json));
  if (family_named(type) == nullptr)
    json.refuse("model_type",
                concat("one of ", known_model_types(), R"(, "gpt2", "gpt" or "pangu")"));
  return read_llama_settings(json);
}

/// The config.json of `source_folder` brought up to date, or a new one if that is empty.
inline boost::json::object model_json(const ModelConfig& config, DType dtype,
                                      const std::string& source_folder) {
  const auto* gpt = std::get_if<GptConfig>(&config);
  boost::json::object json =
      gpt != nullptr ? gpt_json(gpt->resolved(), source_folder)
                     : llama_json(std::get<LlamaConfig>(config).resolved(), source_folder);
  for (const char* key : {"dtype", "torch_dtype"}) {  // the newer, then the older
    json[key] = traits_of(dtype).in_torch;
  }
  for (const char* key : {"auto_map", "transformers_weights"}) json.erase(key);  // they name files
  return json;
}

}  // namespace detail

/// Reads `folder`/config.json as a `LlamaConfig` or a `GptConfig`, according to its `model_type`.
/// For an unknown type it throws, and lists the known ones.
inline ModelConfig read_model_config(const std::string& folder) {
  const std::string path = folder + "/config.json";
  return detail::model_config_of(detail::read_json_object(path), path);
}

}  // namespace zeropar
