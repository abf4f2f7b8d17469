#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/io/file.hpp"

namespace zeropar {
namespace detail {

/// What the Python dictionary at the start of a .npy file says.
class NpyHeader {
 public:
  static constexpr Index max_bytes = 65535;

  explicit NpyHeader(const File& file) : path_(file.path()) {
    const std::string start = file.read_text(0, std::min<Index>(file.size(), 8));
    require(!start.starts_with("PK"), path_,
            " is an .npz archive; save the one array with numpy.save");
    require(start.size() == 8 && start.starts_with("\x93NUMPY") && start[6] >= 1 && start[6] <= 3,
            path_, " is not a .npy file of version 1 to 3");
    const Index length_bytes = start[6] == 1 ? 2 : 4;
    std::uint32_t length = 0;
    file.read(8, length_bytes, &length);
    require(length <= max_bytes, path_, " has a header of ", length, " bytes; the limit is ",
            max_bytes);
    text_ = file.read_text(8 + length_bytes, length);
    data_start = 8 + length_bytes + length;
    std::erase(text_, ' ');
    std::replace(text_.begin(), text_.end(), '"', '\'');

    const std::string_view type = value_of("'descr':'", '\'');
    require(type.size() == 3 && (type[0] == '<' || type[0] == '>') && type[1] == 'f' &&
                (type[2] == '2' || type[2] == '4' || type[2] == '8'),
            path_, " holds ", type.substr(0, 20),
            "; only float16, float32 and float64 can be loaded");
    big_endian = type[0] == '>';
    width = type[2] - '0';
    column_major = text_.find("'fortran_order':True") != std::string::npos;
    read_shape(value_of("'shape':(", ')'));
  }

  Shape shape;
  Index width = 0, data_start = 0;
  bool big_endian = false, column_major = false;

 private:
  std::string_view value_of(std::string_view opening, char closing) const {
    const std::size_t at = text_.find(opening);
    const std::size_t end = at == std::string::npos ? at : text_.find(closing, at + opening.size());
    require(end != std::string::npos, path_, " is not a plain array: its header lacks ", opening);
    return std::string_view(text_).substr(at + opening.size(), end - at - opening.size());
  }

  void read_shape(std::string_view extents) {
    for (const char *at = extents.data(), *end = at + extents.size(); at < end;) {
      Index extent = -1;
      at = std::from_chars(at, end, extent).ptr;
      try {
        shape.push_back(extent);
      } catch (const Error&) {
        fail(path_, " has the shape (", extents.substr(0, 80),
             "), but may have up to 6 extents and 2^48 elements");
      }
      while (at < end && (*at == ',' || *at == 'L')) ++at;  // Python 2 wrote 3L
    }
  }

  std::string path_, text_;
};

inline float npy_value(char* bytes, const NpyHeader& header) {
  if (header.big_endian) std::reverse(bytes, bytes + header.width);
  const auto as = [&](auto value) {
    std::memcpy(&value, bytes, sizeof value);
    return value;
  };
  return header.width == 2   ? to_float(as(Float16{}))
         : header.width == 4 ? as(0.0F)
                             : static_cast<float>(as(0.0));
}

/// Where element `index` of a column-major array lies in row-major order.
inline Index row_major_place(Index index, const Shape& shape) {
  Index place = 0;
  for (int dim = 0; dim < shape.dims(); ++dim) {
    place = (place * shape[dim]) + (index % shape[dim]);
    index /= shape[dim];
  }
  return place;
}

}  // namespace detail

/// Reads a .npy file of 16, 32 or 64-bit floats, for example to pass to `assign`. It accepts C and
/// Fortran order, and either byte order. Throws on any other type, and on a damaged file.
inline HostTensor<float> read_npy(const std::string& path) {
  const detail::File file(path);
  const detail::NpyHeader header(file);
  const Index count = header.shape.elements();
  const Index needed = header.data_start + (count * header.width);
  detail::require(file.size() == needed, path,
                  file.size() < needed ? " is truncated" : " is damaged", ": an array of ",
                  header.shape, " needs ", needed, " bytes, but it has ", file.size());
  HostTensor<float> values(header.shape);
  constexpr Index piece = 1 << 16;
  for (Index done = 0; done < count; done += piece) {
    const Index n = std::min(piece, count - done);
    std::string bytes = file.read_text(header.data_start + (done * header.width), n * header.width);
    for (Index i = 0; i < n; ++i) {
      values[header.column_major ? detail::row_major_place(done + i, header.shape) : done + i] =
          detail::npy_value(bytes.data() + (i * header.width), header);
    }
  }
  return values;
}

}  // namespace zeropar
