#pragma once

// The examples' vision transformer and Whisper, on the inputs of a reference file.

#include "../../examples/capabilities/vit.hpp"
#include "../../examples/capabilities/whisper.hpp"

namespace test {

inline zeropar::HostTensor<float> stored_floats(const zeropar::Safetensors& file,
                                                const std::string& name) {
  zeropar::HostTensor<float> values(file.shape(name));
  file.read(name, 0, values.size(), values.data());
  return values;
}

inline zeropar::HostTensor<zeropar::Token> stored_ids(const zeropar::Safetensors& file,
                                                      const std::string& name) {
  const zeropar::HostTensor<float> values = stored_floats(file, name);
  zeropar::HostTensor<zeropar::Token> ids(values.shape());
  std::transform(values.begin(), values.end(), ids.begin(),
                 [](float id) { return static_cast<zeropar::Token>(id); });
  return ids;
}

struct VitCase {
  using Model = pretrained::Vit;

  static auto batch(const zeropar::Safetensors& file) {
    return zeropar::Batch{stored_floats(file, "pixel_values"), stored_ids(file, "labels")};
  }
  auto operator()(const Model& vit, const auto& micro) const {
    return zeropar::cross_entropy(vit(micro.x), micro.y);
  }
};

struct WhisperCase {
  using Model = pretrained::Whisper;

  static auto batch(const zeropar::Safetensors& file) {
    using Ids = zeropar::HostTensor<zeropar::Token>;
    return pretrained::Transcripts<zeropar::HostTensor<float>, Ids, Ids>{
        stored_floats(file, "input_features"), stored_ids(file, "decoder_input_ids"),
        stored_ids(file, "labels")};
  }
  auto operator()(const Model& whisper, const auto& micro) const { return whisper.loss(micro); }
};

}  // namespace test
