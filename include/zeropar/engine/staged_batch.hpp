#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "zeropar/engine/batch.hpp"
#include "zeropar/tensor/whole_sequences.hpp"

namespace zeropar::detail {

/// A batch on the device, cut by rows into micro-batches and by positions over cp. When the rows do
/// not divide evenly the last micro-batches are shorter, or empty.
template <Backend B>
class StagedBatch {
 public:
  StagedBatch(Rank<B>& rank, DType dtype) : rank_(rank), dtype_(dtype) {}

  /// Until `release`, staging another batch of the same shapes refills the same memory.
  void stage(std::span<const HostField> fields, int micro_batches, const SequenceSplit& split) {
    split_ = split;
    rows_ = count_rows(fields);
    if (staged_.empty() && split.mesh.ep > 1) learn_peer_rows(micro_batches);
    if (split_.mesh.cp > 1) require_splittable(fields);
    fields_per_micro_batch_ = fields.size();
    staged_.resize(fields.size() * to_size(micro_batches));
    DeviceField* next = staged_.data();
    for (int micro = 0; micro < micro_batches; ++micro) {
      for (const HostField& field : fields) {
        upload(*next++, field, share_of(rows_, micro_batches, micro));
      }
    }
  }

  Index rows() const { return rows_; }

  std::span<const DeviceField> operator[](int micro) const {
    return std::span(staged_).subspan(to_size(micro) * fields_per_micro_batch_,
                                      fields_per_micro_batch_);
  }

  /// Returns the number of rows that each ep rank has in this micro-batch; empty if ep is 1.
  std::span<const Index> peer_rows(int micro) const {
    return std::span(peer_rows_).subspan(to_size(micro) * peer_totals_.size(), peer_totals_.size());
  }

  void release() { staged_.clear(); }

 private:
  /// Experts with a capacity need the other ep ranks' row counts to size their buffers.
  void learn_peer_rows(int micro_batches) {
    rank_.gather_counts(rank_.groups().experts(), rows_, peer_totals_, "the numbers of samples");
    peer_rows_.clear();
    for (int micro = 0; micro < micro_batches; ++micro) {
      for (const Index total : peer_totals_)
        peer_rows_.push_back(share_of(total, micro_batches, micro).size());
    }
  }

  /// A field with one entry for each row stays whole under cp.
  static bool has_positions(const Shape& shape) { return shape.dims() > 1 && shape[seq] != 1; }

  void require_splittable(std::span<const HostField> fields) const {
    for (std::size_t f = 0; f < fields.size(); ++f) {
      const Shape& shape = fields[f].shape;
      if (has_positions(shape) && !split_.can_cut(shape[seq]))
        split_.require_length(shape[seq], concat(", in field ", f, " of the batch, ", shape, ","));
    }
  }

  void upload(DeviceField& to, const HostField& field, Range rows) {
    const Index row_bytes = field.shape.after(0) * field_element_bytes;
    to.shape = field.shape.with(0, rows.size())
                   .with(Roles{0, has_positions(field.shape) ? seq : Roles::none});
    to.host = static_cast<const std::byte*>(field.data) + (rows.begin * row_bytes);
    to.first_row = rows.begin;
    const Index elements = split_.local(to.shape).elements();
    const auto allocate = [&](Index bytes) {
      return rank_.memory().allocate(bytes, Use::activations);
    };
    if (!to.data) to.data = allocate(elements * field_element_bytes);
    const bool splits = split_.mesh.cp > 1;
    const Buffer whole = !splits    ? to.data
                         : to.whole ? to.whole
                                    : allocate(rows.size() * row_bytes);
    if (!field.floating) to.whole = whole;
    rank_.stream().upload(whole.data(), to.host, rows.size() * row_bytes);
    if (splits)
      copy_positions(rank_.stream(), split_, to.shape, field_element_bytes, whole, to.data,
                     Towards::part);

    if (!field.floating || dtype_ == DType::fp32) {
      to.rounded = to.data;
      return;
    }
    if (!to.rounded) to.rounded = allocate(elements * size_of(dtype_));
    convert(rank_.stream(), to.rounded.data(), dtype_, to.data.data(), DType::fp32, elements);
  }

  Rank<B>& rank_;
  SequenceSplit split_;
  DType dtype_;
  std::vector<DeviceField> staged_;
  std::size_t fields_per_micro_batch_ = 0;
  Index rows_ = 0;
  std::vector<Index> peer_totals_, peer_rows_;
};

}  // namespace zeropar::detail
