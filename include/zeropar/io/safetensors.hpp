#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "zeropar/io/json.hpp"

namespace zeropar {

/// Reads the tensors of a `.safetensors` file, or of a Hugging Face folder with one such file or an
/// index of several. The constructor reads and checks only the headers; any thread may then read
/// any slice. Throws, naming the file, if one is missing or damaged.
class Safetensors {
 public:
  static constexpr Index max_header_bytes = 100'000'000;

  /// Whether `folder` has weights in this format.
  static bool found_in(const std::string& folder) {
    return detail::path_exists(folder + single_file) || detail::path_exists(folder + index_file);
  }

  explicit Safetensors(const std::string& path) : path_(path) {
    if (!detail::is_folder(path)) {
      open(path);
    } else if (detail::path_exists(path + single_file) || !found_in(path)) {
      open(path + single_file);
    } else {
      for (const std::string& file : indexed_files(path + index_file))
        open(detail::concat(path, "/", file));
    }
  }

  const std::string& path() const { return path_; }

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(tensors_.size());
    for (const auto& [name, tensor] : tensors_) all.push_back(name);
    return all;
  }

  /// Throws if there is no such tensor, or it is not fp32, bf16 or fp16.
  const Shape& shape(const std::string& name) const { return floating(name).shape; }

  DType dtype(const std::string& name) const {
    const std::string& stored = floating(name).dtype;
    return stored == "F32" ? DType::fp32 : stored == "BF16" ? DType::bf16 : DType::fp16;
  }

  /// Reads the elements [first, first + count) of the flattened tensor, in their stored dtype.
  void read_stored(const std::string& name, Index first, Index count, void* to) const {
    const Entry& tensor = with_elements(name, first, count);
    const Index width = element_bytes(tensor.dtype);
    files_[tensor.file].read(tensor.bytes.begin + (first * width), count * width, to);
  }

  /// Reads the same elements, converted to fp32.
  void read(const std::string& name, Index first, Index count, float* to) const {
    const Entry& tensor = with_elements(name, first, count);
    const detail::File& file = files_[tensor.file];
    if (tensor.dtype == "F32") {
      file.read(tensor.bytes.begin + (first * 4), count * 4, to);
    } else if (tensor.dtype == "BF16") {
      read_narrow<BFloat16>(file, tensor.bytes.begin + (first * 2), count, to);
    } else {
      read_narrow<Float16>(file, tensor.bytes.begin + (first * 2), count, to);
    }
  }

 private:
  static constexpr const char* single_file = "/model.safetensors";
  static constexpr const char* index_file = "/model.safetensors.index.json";

  struct Entry {
    std::size_t file;
    std::string dtype;
    Shape shape;
    Range bytes;  // within the file
  };

  template <class T>
  static void read_narrow(const detail::File& file, Index offset, Index count, float* to) {
    constexpr Index step = 16384;
    std::array<T, step> narrow;
    for (Index done = 0; done < count; done += step) {
      const Index n = std::min(step, count - done);
      file.read(offset + (done * bytes_of<T>), n * bytes_of<T>, narrow.data());
      const Index whole = n / 32 * 32;  // g++ -O2 vectorises only a loop that leaves no remainder.
      for (Index i = 0; i < whole; ++i) to[done + i] = to_float(narrow[detail::to_size(i)]);
      for (Index i = whole; i < n; ++i) to[done + i] = to_float(narrow[detail::to_size(i)]);
    }
  }

  /// 0 for a dtype that is never read.
  static Index element_bytes(const std::string& dtype) {
    return dtype == "F32" ? 4 : dtype == "BF16" || dtype == "F16" ? 2 : 0;
  }

  const Entry& floating(const std::string& name) const {
    const auto found = tensors_.find(name);
    detail::require(found != tensors_.end(), path_, " has no tensor named ", name);
    detail::require(element_bytes(found->second.dtype) > 0, path_, ": ", name, " is stored as ",
                    found->second.dtype, "; only F32, BF16 and F16 can be loaded");
    return found->second;
  }

  const Entry& with_elements(const std::string& name, Index first, Index count) const {
    const Entry& tensor = floating(name);
    detail::require(first >= 0 && count >= 0 && count <= tensor.shape.elements() - first, path_,
                    ": ", name, " is ", tensor.shape, " and has no elements ", first, " to ",
                    first + count);
    return tensor;
  }

  static std::set<std::string> indexed_files(const std::string& index_path) {
    const boost::json::object index = detail::read_json_object(index_path);
    const detail::JsonView map = detail::JsonView(index, index_path).child("weight_map");
    std::set<std::string> files;
    for (const auto& member : map.members()) {
      const std::string_view name(member.key().data(), member.key().size());
      const std::string file = map.text(name);
      if (file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
        map.refuse(name, "the name of a file in the same folder");
      }
      files.insert(file);
    }
    return files;
  }

  void open(const std::string& path) {
    const detail::File& file = files_.emplace_back(path);
    detail::require(
        !file.read_text(0, std::min<Index>(file.size(), 15)).starts_with("version https:"), path,
        " is a Git LFS pointer, not the weights; run `git lfs pull` in its folder");
    std::uint64_t length = 0;
    file.read(0, sizeof length, &length);
    detail::require(length <= max_header_bytes, path,
                    " is not a safetensors file: its header claims ", length,
                    " bytes, and the limit is ", max_header_bytes);
    const Index start = 8 + static_cast<Index>(length);
    detail::require(start <= file.size(), path, " is truncated: its header needs ", start,
                    " bytes, but it has ", file.size());
    const boost::json::object header =
        detail::parse_json_object(file.read_text(8, start - 8), "the header of " + path);
    std::vector<Range> ranges;
    for (const auto& member : header) {
      const std::string name(member.key().data(), member.key().size());
      if (name == "__metadata__") continue;
      const Entry tensor = parse_entry(detail::JsonView(header, path).child(name), start);
      detail::require(tensor.bytes.end <= file.size(), path, " is truncated: ", name,
                      " ends at byte ", tensor.bytes.end, ", but the file has ", file.size());
      detail::require(tensors_.emplace(name, tensor).second, path, ": ", name,
                      " is also in another file");
      ranges.push_back(tensor.bytes);
    }
    require_tiling(file, start, ranges);
  }

  Entry parse_entry(const detail::JsonView& fields, Index start) const {
    Entry tensor{files_.size() - 1, fields.text("dtype"), {}, {}};
    try {
      for (const Index extent : counts(fields, "shape")) tensor.shape.push_back(extent);
    } catch (const Error&) {
      fields.refuse("shape", "a list of up to 6 extents, with at most 2^48 elements in all");
    }
    const std::vector<Index> offsets = counts(fields, "data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1])
      fields.refuse("data_offsets", "[begin, end]");
    tensor.bytes = {start + offsets[0], start + offsets[1]};
    const Index needed = tensor.shape.elements() * element_bytes(tensor.dtype);
    if (element_bytes(tensor.dtype) > 0 && tensor.bytes.size() != needed) {
      fields.refuse("data_offsets", detail::concat(needed, " bytes apart for ", tensor.shape));
    }
    return tensor;
  }

  static std::vector<Index> counts(const detail::JsonView& fields, std::string_view key) {
    const boost::json::value* list = fields.find(key);
    if (list == nullptr || !list->is_array()) fields.refuse(key, "a list of counts");
    std::vector<Index> result;
    for (const boost::json::value& item : list->get_array()) {
      const Index count = detail::JsonView::as_integer(item).value_or(-1);
      if (count < 0 || count > (Index{1} << 60)) fields.refuse(key, "a list of counts");
      result.push_back(count);
    }
    return result;
  }

  static void require_tiling(const detail::File& file, Index start, std::vector<Range>& ranges) {
    std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) {
      return a.begin != b.begin ? a.begin < b.begin : a.end < b.end;
    });
    ranges.push_back({file.size(), file.size()});
    Index covered = start;
    for (const Range range : ranges) {
      detail::require(range.begin == covered, file.path(), " is damaged: its tensors ",
                      range.begin < covered ? "overlap" : "leave a gap", " at byte ",
                      std::min(covered, range.begin));
      covered = range.end;
    }
  }

  std::string path_;
  std::vector<detail::File> files_;
  std::map<std::string, Entry> tensors_;
};

}  // namespace zeropar
