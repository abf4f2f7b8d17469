// A host that compiles Boost.JSON itself, and also has zeropar read JSON.

#include <boost/json/src.hpp>
#include <zeropar/io/safetensors.hpp>

bool works(int steps);

int main(int /*argc*/, char** argv) {
  const auto steps = boost::json::parse(R"({"steps": 50})").at("steps").to_number<int>();
  const zeropar::Safetensors weights(argv[1]);
  if (weights.shape("model.embed_tokens.weight").dims() != 2) return 1;
  return works(steps) ? 0 : 1;
}
