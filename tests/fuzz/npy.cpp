// One file. "HEADER\fDATA" gets the magic number and the header's length here, so that a header can
// change its length.

#include "zeropar/io/npy.hpp"

#include "fuzz/target.hpp"

namespace fuzz {
namespace {

std::string npy_file(std::string text) {
  if (!text.starts_with('{')) return text;
  const std::size_t length = std::min(text.find('\f'), text.size());
  return std::string("\x93NUMPY\x02\x00", 8) + little_endian({static_cast<Index>(length)}, 4) +
         text.erase(length, 1);
}

std::string array_of(const char* type, const char* order, const char* shape, std::size_t bytes) {
  return concat("{'descr': '", type, "', 'fortran_order': ", order, ", 'shape': ", shape, ", }\n\f",
                std::string(bytes, '<'));
}

}  // namespace

void read_input(std::string_view input) {
  const std::string file = npy_file(std::string(input));
  const zp::HostTensor<float> values = zp::read_npy(put("array.npy", file));
  expect(2 * values.size() < std::ssize(file), "no more elements than the file has room for");
  // Data of equal bytes gives equal elements, so one that was never written would show.
  const std::string_view data = std::string_view(file).substr(
      file.size() - std::min(file.size(), to_size(8 * values.size())));
  if (data.find_first_not_of('<') != std::string_view::npos) return;
  for (const float value : values) expect(value > 0.0F, "every element to be filled");
}

std::vector<std::string> seeds() {
  return {array_of("<f8", "False", "(2, 3)", 48),  array_of(">f8", "True", "(2, 1, 3)", 48),
          array_of("<f4", "True", "(3L, 2L)", 24), array_of("<f2", "False", "()", 2),
          array_of(">f4", "False", "(0,)", 0),     npy_file(array_of("<f2", "False", "(4,)", 8))};
}

std::vector<std::string> words() {
  return {"<i8", "|b1", "PK", "-1", "281474976710656", "9223372036854775807", "1, 1, 1, 1, ", "\""};
}

}  // namespace fuzz
