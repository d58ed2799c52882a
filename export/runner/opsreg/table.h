// A dynamic table as a package reads it. It mirrors table.py.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include <map>

#include "gpu.h"
#include "hashing.h"

namespace opsreg::detail {

// Ids with their tables and rows. Those after the last row are erased.
struct Listing {
  at::Tensor ids, tables, rows;
};

struct Room {
  c10::Device device;
  std::optional<int64_t> spare_rows;
  std::optional<double> gpu_budget;
};

// By numbers along the first axis, or by a mask.
inline at::Tensor pick(const at::Tensor& x, const at::Tensor& at) {
  return x.index(c10::List<std::optional<at::Tensor>>({at}));
}

inline void write_at(const at::Tensor& x, const at::Tensor& at, const at::Tensor& values) {
  if (at.numel()) x.index_put_(c10::List<std::optional<at::Tensor>>({at}), values);
}

// The first `split_` rows are on the device, and the others in pinned host memory.
class ServedTable {
 public:
  // The first rows of `listing` are the likeliest to be read.
  ServedTable(const Listing& listing, int64_t table_count, int64_t seed, Room room)
      : room_(room), seed_(seed), used_(listing.rows.size(0)) {
    const at::Tensor ids = listing.ids.to(room.device), tables = listing.tables.to(room.device);
    const at::Tensor sizes = tables.bincount({}, table_count).cpu();
    std::vector<int64_t> offsets = {0};
    for (int64_t table = 0; table < table_count; ++table) {
      const int64_t size = sizes[table].item<int64_t>();
      const int64_t capacity = size + room.spare_rows.value_or(size / 4 + 1024);
      offsets.push_back(offsets.back() + buckets_for(capacity));
      split_ = capacity_ += capacity;
    }
    if (capacity_ >> 31) {
      throw PackageError("a table would have ", capacity_, " rows, but may have 2^31 - 1");
    }
    const int64_t dim = listing.rows.size(1), count = std::max<int64_t>(offsets.back(), 2);
    if (room.gpu_budget) {
      split_ = std::min<double>(split_, *room.gpu_budget / (dim * listing.rows.itemsize()));
    }
    const auto integers = ids.options(), floats = integers.dtype(listing.rows.dtype());
    const int64_t others = capacity_ - split_, first = std::min(used_, split_);
    offsets_ = at::tensor(offsets).to(room.device);
    ids_ = at::zeros({count, kBucket}, integers);
    tags_ = at::zeros({count, kBucket}, integers.dtype(c10::kShort));
    rows_ = at::zeros({count, kBucket}, integers.dtype(c10::kInt));
    weight_ = at::zeros({std::max<int64_t>(split_, 2), dim}, floats);
    rest_ = others ? pinned_zeros({std::max<int64_t>(others, 2), dim}, floats)
                   : at::zeros({2, dim}, floats);

    const at::Tensor buckets = buckets_of(ids, tables), lanes = ranks_among_equals(buckets);
    if ((lanes >= kBucket).any().item<bool>()) {
      throw PackageError("the ids of a table crowd one bucket; it may repeat some");
    }
    const at::Tensor slots = buckets * kBucket + lanes;
    write_at(ids_.view(-1), slots, ids);
    write_at(tags_.view(-1), slots, tags_of(ids));
    write_at(rows_.view(-1), slots, at::arange(used_, rows_.options()));
    weight_.slice(0, 0, first).copy_(listing.rows.slice(0, 0, first));
    rest_.slice(0, 0, used_ - first).copy_(listing.rows.slice(0, first));
    freed_ = at::empty({0}, integers);
    slots_ = at::full({others ? split_ : 0}, -1, integers);
    if (others) slots_.slice(0, 0, first).copy_(slots.slice(0, 0, first));
    tensors_ = {{"seed", at::full({}, seed, integers)}, {"split", at::full({1}, split_, integers)},
                {"offsets", offsets_}, {"ids", ids_}, {"tags", tags_}, {"rows", rows_},
                {"weight", weight_}, {"rest", rest_}};
  }

  // What compiled code reads.
  const std::map<std::string, at::Tensor>& tensors() const { return tensors_; }
  const Room& room() const { return room_; }

  // The slots of its ids, or -1. Those and its tables are on the device, here and below.
  at::Tensor find(const Listing& listing) const {
    const auto buckets = buckets_of(listing.ids, listing.tables).split(kSearched);
    std::vector<at::Tensor> slots;
    for (const at::Tensor& ids : listing.ids.split(kSearched)) {
      const at::Tensor& bucket = buckets[slots.size()];
      const at::Tensor matches =
          (pick(ids_, bucket) == ids.unsqueeze(1)) & (pick(tags_, bucket) != 0);
      const auto [is_found, lane] = matches.to(c10::kByte).max(1);
      slots.push_back(at::where(is_found > 0, bucket * kBucket + lane, -1));
    }
    return at::cat(slots);
  }

  // Of those among its ids that this table has, with the rows that they have here.
  int64_t digest(const Listing& listing, const at::Tensor& slots) const {
    const at::Tensor held = where_true(slots >= 0);
    return digest_of(pick(listing.ids, held), pick(listing.tables, held),
                     rows_at(places_of(pick(slots, held)), room_.device));
  }

  // What makes these changes, with no wait for the device. It is empty if they do not fit.
  std::function<void()> planned(const Listing& listing, const at::Tensor& found) {
    const int64_t count = listing.rows.size(0);
    const at::Tensor slots = found.slice(0, 0, count).clone(), others = found.slice(0, count);
    const at::Tensor erased = pick(others, others >= 0), gone = places_of(erased);
    const at::Tensor fresh = where_true(slots < 0), ids = pick(listing.ids, fresh);
    const int64_t taken = fresh.size(0);
    const int64_t used = used_ + std::max<int64_t>(taken - gone.size(0) - freed_.size(0), 0);
    const at::Tensor empties = empty_slots(buckets_of(ids, pick(listing.tables, fresh)));
    if (used > capacity_ || (empties < 0).any().item<bool>()) return {};
    const at::Tensor free = at::cat({gone, freed_, at::arange(used_, used, ids.options())});
    const at::Tensor places = places_of(slots);
    write_at(slots, fresh, empties);
    write_at(places, fresh, free.slice(0, 0, taken));
    Writes writes = {{tags_.view(-1), erased, at::zeros({}, tags_.options())},
                     {ids_.view(-1), empties, ids},
                     {tags_.view(-1), empties, tags_of(ids)}};
    const int64_t hand = slots_.numel() ? promote(writes, slots, places, gone) : 0;
    const at::Tensor rows = listing.rows.to(room_.device), is_first = places < split_;
    writes.push_back({rows_.view(-1), slots, places.to(c10::kInt)});
    writes.push_back({weight_, pick(places, is_first), pick(rows, is_first)});
    writes.push_back({rest_, pick(places, ~is_first) - split_, pick(rows, ~is_first)});
    return [=, this] {
      for (const auto& [x, at, values] : writes) write_at(x, at, values);
      used_ = used, freed_ = free.slice(0, taken), hand_ = hand;
    };
  }

  // Another table, with these changes and the default room to spare.
  ServedTable grown(const Listing& listing, const at::Tensor& found) const {
    const at::Tensor is_kept = (tags_ != 0).view(-1);
    is_kept.index_fill_(0, pick(found, found >= 0), false);
    const auto [places, order] = places_of(where_true(is_kept)).sort();
    const at::Tensor slots = pick(where_true(is_kept), order);
    const at::Tensor tables = at::searchsorted(offsets_ * kBucket, slots, false, true) - 1;
    auto both = [&](const at::Tensor& given, const at::Tensor& kept) {
      return at::cat({given.slice(0, 0, listing.rows.size(0)), kept});
    };
    const Listing all = {both(listing.ids, pick(ids_.view(-1), slots)),
                         both(listing.tables, tables),
                         both(listing.rows, rows_at(places, c10::kCPU))};
    return {all, offsets_.size(0) - 1, seed_, {room_.device, std::nullopt, room_.gpu_budget}};
  }

 private:
  // At once, as each id is compared with a whole bucket.
  static constexpr int64_t kSearched = 1 << 16;
  // Each is a tensor, places along its first axis, and their values.
  using Writes = std::vector<std::array<at::Tensor, 3>>;

  static at::Tensor where_true(const at::Tensor& mask) { return mask.nonzero().select(1, 0); }

  // Rows that training changed are those in use, so they trade `places` with older ones.
  int64_t promote(Writes& writes, const at::Tensor& slots, const at::Tensor& places,
                  const at::Tensor& gone) const {
    const int64_t count = std::min(places.size(0), split_);
    const at::Tensor window = (hand_ - 1 - at::arange(count, places.options())).remainder(split_);
    const at::Tensor is_spoken_for =
        at::isin(window, at::cat({places, gone})) | (pick(slots_, window) < 0);
    const at::Tensor beyond = where_true(places >= split_);
    const at::Tensor leaving = pick(window, ~is_spoken_for).slice(0, 0, beyond.size(0));
    const at::Tensor coming = beyond.slice(0, 0, leaving.size(0)), vacated = pick(places, coming);
    write_at(places, coming, leaving);
    const at::Tensor is_first = places < split_;
    writes.push_back({rows_.view(-1), pick(slots_, leaving), vacated.to(c10::kInt)});
    writes.push_back({rest_, vacated - split_, pick(weight_, leaving)});
    writes.push_back({slots_, pick(gone, gone < split_), at::full({}, -1, gone.options())});
    writes.push_back({slots_, pick(places, is_first), pick(slots, is_first)});
    return leaving.numel() ? leaving[-1].item<int64_t>() : (hand_ + split_ - count) % split_;
  }

  at::Tensor buckets_of(const at::Tensor& ids, const at::Tensor& tables) const {
    const at::Tensor first = pick(offsets_, tables), count = pick(offsets_, tables + 1) - first;
    const at::Tensor share = top_bits(mixed(ids + tables * kTableSeed + seed_), 32);
    return first + (share * count).bitwise_right_shift(32);
  }

  // Another for each entry, or -1.
  at::Tensor empty_slots(const at::Tensor& buckets) const {
    const auto ranks = ranks_among_equals(buckets).split(kSearched);
    std::vector<at::Tensor> slots;
    for (const at::Tensor& bucket : buckets.split(kSearched)) {
      const at::Tensor empties = (pick(tags_, bucket) == 0).cumsum(1, c10::kInt);
      const at::Tensor lane = (empties <= ranks[slots.size()].unsqueeze(1)).sum(1);
      slots.push_back(at::where(lane < kBucket, bucket * kBucket + lane, -1));
    }
    return at::cat(slots);
  }

  at::Tensor places_of(const at::Tensor& slots) const {
    return pick(rows_.view(-1), slots).to(c10::kLong);
  }

  at::Tensor rows_at(const at::Tensor& places, c10::Device device) const {
    const auto shape = {places.size(0), weight_.size(1)};
    const at::Tensor rows = at::empty(shape, weight_.options().device(device));
    for (int64_t start = 0; start < places.size(0); start += kSearched) {
      const at::Tensor part = places.slice(0, start, start + kSearched), is_first = part < split_;
      rows.slice(0, start, start + kSearched)
          .copy_(at::where(is_first.unsqueeze(1), pick(weight_, part * is_first),
                           pick(rest_, (part - split_).clamp_min(0))));
    }
    return rows;
  }

  Room room_;
  int64_t seed_, used_, capacity_ = 0, split_ = 0;
  int64_t hand_ = 0;  // The rows before it, going round, are the next to leave the device.
  at::Tensor offsets_, ids_, tags_, rows_, weight_, rest_, freed_;
  at::Tensor slots_;  // With two tiers, the slot of each row on the device.
  std::map<std::string, at::Tensor> tensors_;
};

}  // namespace opsreg::detail
