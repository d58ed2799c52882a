// Where an id lies, and the digest of rows. It mirrors hashing.py and layout.py.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

#include <numeric>

namespace opsreg::detail {

inline constexpr int64_t kBucket = 128, kTableSeed = 0x1E3779B97F4A7C15;

inline int64_t buckets_for(int64_t rows) {
  return rows <= kBucket ? 1 : 2 * ((rows + kBucket - 1) / kBucket);
}

inline at::Tensor top_bits(const at::Tensor& x, int bits) {
  return x.bitwise_right_shift(64 - bits) & ((int64_t{1} << bits) - 1);
}

inline at::Tensor mixed(at::Tensor x) {
  for (uint64_t factor : {0xFF51AFD7ED558CCDu, 0xC4CEB9FE1A85EC53u}) {
    x = (x ^ top_bits(x, 31)) * static_cast<int64_t>(factor);
  }
  return x ^ top_bits(x, 31);
}

inline at::Tensor tags_of(const at::Tensor& ids) {
  return (mixed(ids) & 0x7FFF).clamp_min(1).to(c10::kShort);
}

// How many earlier entries have each one's bucket.
inline at::Tensor ranks_among_equals(const at::Tensor& buckets) {
  const auto [in_order, order] = buckets.sort(std::optional(true), 0);
  const at::Tensor ranks =
      at::arange(order.size(0), order.options()) - at::searchsorted(in_order, in_order);
  return ranks.scatter(0, order, ranks);
}

// Of each bucket of a trainer's store, in which the tables are shuffled together.
inline at::Tensor tables_of_buckets(const at::Tensor& offsets) {
  const int64_t total = offsets[-1].item<int64_t>();
  int64_t step = total * 618 / 1000;
  while (std::gcd(step, total) != 1) ++step;
  const at::Tensor order = at::arange(total, offsets.options());
  const at::Tensor in_order = at::searchsorted(offsets, order, false, /*right=*/true) - 1;
  return in_order.scatter(0, (order * step).remainder(total), in_order);
}

// The sum of a hash of each id with its row.
inline int64_t digest_of(const at::Tensor& ids, const at::Tensor& tables, const at::Tensor& rows) {
  const at::Tensor words = rows.contiguous().view(rows.itemsize() == 2 ? c10::kShort : c10::kInt);
  const at::Tensor factors = mixed(at::arange(words.size(1), ids.options()) + 1) | 1;
  std::vector<at::Tensor> sums;
  for (const at::Tensor& part : words.split(std::max<int64_t>((1 << 24) / words.size(1), 1))) {
    sums.push_back((part.to(ids.device()) * factors).sum(1));
  }
  return mixed(mixed(ids + tables * kTableSeed) + at::cat(sums)).sum().item<int64_t>();
}

}  // namespace opsreg::detail
