#pragma once

// What the vision transformer and Whisper share.

#include <boost/json.hpp>
#include <fstream>
#include <string>
#include <zeropar/zeropar.hpp>

namespace pretrained {

namespace zp = zeropar;

/// The numbers in a Hugging Face folder's config.json.
class Config {
 public:
  explicit Config(const std::string& folder) {
    std::ifstream file(folder + "/config.json");
    if (!file) throw std::runtime_error("cannot read " + folder + "/config.json");
    keys_ = boost::json::parse(std::string(std::istreambuf_iterator<char>(file), {})).as_object();
  }

  zp::Index operator[](const char* key) const { return keys_.at(key).to_number<zp::Index>(); }
  float real(const char* key) const { return keys_.at(key).to_number<float>(); }
  zp::Index size_of(const char* key) const { return std::ssize(keys_.at(key).as_object()); }

 private:
  boost::json::object keys_;
};

using Widening = zp::Parallel<zp::ColWise, zp::Linear>;
using Narrowing = zp::Parallel<zp::RowWise, zp::Linear>;
inline const zp::LinearOptions biased{.bias = true};

}  // namespace pretrained
