// Readies a package's new tables and weights, and puts them in place. It mirrors updates.py.
#pragma once

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "weights.h"

namespace opsreg::detail {

struct Held {
  Table described;  // With the seed, version and digest that it has now.
  std::shared_ptr<ServedTable> table;

  std::string name() const {
    const std::string& prefix = described.prefixes.at(0);
    return "'" + prefix.substr(0, prefix.size() - 1) + "'";
  }

  void fill(const Listing& listing, Room room) {
    table = std::make_shared<ServedTable>(listing, described.names.size(), described.seed, room);
  }
};

struct Update {
  Constants dense;
  std::vector<Held> held;
  std::vector<std::function<void()>> commits;
  int64_t written;
};

// For one thread at a time. Only `commit` must keep requests out.
class Updates {
 public:
  Updates(const Manifest& manifest, torch::inductor::AOTIModelPackageLoader& loader,
          const std::string& path, const Archive& archive, Room room)
      : manifest_(manifest), loader_(loader), device_(room.device) {
    for (const std::string& name : loader.get_constant_fqns()) compiled_.insert(name);
    auto bytes_of = [](const Table& t) { return (t.size + 1) * t.dim * c10::elementSize(t.dtype); };
    size_t total = 0, embedded = 0;
    for (const Table& table : manifest.tables) {
      total += bytes_of(table), embedded += table.is_embedded * bytes_of(table);
    }
    if (room.gpu_budget && embedded > kMostEmbeddedUnderABudget) {
      throw PackageError(path, " cannot keep to gpu_budget, as its code holds ", embedded >> 20,
                         " MiB of rows; package it with embed_tables=False");
    }
    auto read = [&](const at::Tensor& x, const Place& place) {
      archive.read_into(static_cast<char*>(x.data_ptr()), x.nbytes(), place.first, place.second);
      return x;
    };
    for (const Table& table : manifest.tables) {
      const at::Tensor ids = read(at::empty({2, table.size}, c10::kLong), table.ids);
      const at::Tensor rows = read(at::empty({table.size, table.dim}, table.dtype), table.rows);
      Room own = room;
      if (own.gpu_budget) *own.gpu_budget *= static_cast<double>(bytes_of(table)) / total;
      held_.emplace_back(Held{table, nullptr}).fill({ids[0], ids[1], rows}, own);
      for (const auto& [name, x] : constants_of(held_.back())) aliases_[name] = x.detach();
    }
    if (!aliases_.empty()) loader.load_constants(aliases_, false, false, /*user_managed=*/true);
  }

  Updates(const Updates&) = delete;

  ~Updates() {
    for (const auto& alias : aliases_) alias.second.set_();
  }

  Update of_state_dict(const StateDict& state) const {
    Update update{{}, held_, {}, written_};
    StateDict dense = state;
    for (Held& held : update.held) {
      const auto& prefixes = held.described.prefixes;
      auto is_given = [&](const std::string& prefix) { return has_prefix(state, prefix); };
      if (auto found = std::ranges::find_if(prefixes, is_given); found != prefixes.end()) {
        restore(held, state, *found);
      }
      for (const std::string& prefix : prefixes) {
        std::erase_if(dense, [&](const auto& entry) { return entry.first.starts_with(prefix); });
      }
    }
    if (!dense.empty() || state.empty()) {
      update.dense = staged(dense, manifest_.weights, compiled_, device_);
    }
    return update;
  }

  Update of_delta(const std::string& path) const {
    const Delta delta = read_delta(path);
    const std::string outer = outer_prefix(delta);
    const std::vector<Change> changes = matched(delta, outer, path);
    if (delta.written == written_) {
      throw DeltaError(path, " is repeated: the package has just taken it");
    }
    if (delta.written < written_) {
      throw DeltaError(path, " is repeated or out of order: the package has a later one");
    }
    Update update{{}, held_, {}, delta.written};
    StateDict dense;
    for (const auto& [name, x] : delta.dense) dense[outer + name] = x;
    try {
      if (!dense.empty()) update.dense = staged(dense, manifest_.weights, compiled_, device_);
    } catch (const ArgumentError& error) {
      throw DeltaError(path, " is from another model: its ", error.what());
    }
    for (size_t n = 0; n < changes.size(); ++n) {
      if (auto commit = planned(update.held[n], changes[n], path)) update.commits.push_back(commit);
    }
    return update;
  }

  // Gives whether any tensor has moved, and leaves the old tables in `update`.
  bool commit(Update& update) {
    if (!update.dense.empty()) loader_.load_constants(update.dense, false, false);
    for (const auto& commit : update.commits) commit();
    bool has_moved = false;
    for (size_t n = 0; n < held_.size(); ++n) {
      if (update.held[n].table == held_[n].table) continue;
      for (const auto& [name, x] : constants_of(update.held[n])) aliases_.at(name).set_(x);
      has_moved = true;
    }
    // It has noted their addresses.
    if (has_moved) loader_.load_constants(aliases_, false, false, /*user_managed=*/true);
    held_.swap(update.held);
    written_ = update.written;
    return has_moved;
  }

 private:
  static constexpr size_t kMostEmbeddedUnderABudget = 64 << 20;

  Constants constants_of(const Held& held) const {
    Constants constants;
    for (const std::string& prefix : held.described.prefixes) {
      for (const auto& [name, x] : held.table->tensors()) {
        if (compiled_.contains(prefix + name)) constants[prefix + name] = x;
      }
    }
    return constants;
  }

  // From a trainer's entries, as saved.py reads them.
  void restore(Held& held, const StateDict& state, const std::string& prefix) const {
    auto whole = [&](const char* name) {
      const auto found = state.find(prefix + name);
      if (found == state.end() || !found->second.defined() || found->second.is_meta()) {
        throw ArgumentError("state_dict lacks the whole tensor ", prefix, name);
      }
      return found->second.detach().cpu();
    };
    Table& table = held.described;
    const int64_t format = whole("format").item<int64_t>();
    if (format < 1 || format > 2) {
      throw ArgumentError(prefix, "format is ", format,
                          ", but this opsreg reads up to 2; upgrade it");
    }
    const at::Tensor weight = whole("weight").flatten(0, -2);
    if (!whole("names").equal(at::tensor(table.names)) || weight.size(1) != table.dim) {
      throw ArgumentError(prefix, "names or the width of ", prefix, "weight is another table's");
    }
    at::Tensor slots = whole("tags").flatten().nonzero().select(1, 0);
    slots = pick(slots, pick(whole("scores").flatten(), slots).argsort(true, 0, true));
    const at::Tensor rows = format > 1 ? pick(whole("rows").flatten(), slots) : slots;
    if (((rows < 0) | (rows >= weight.size(0))).any().item<bool>()) {
      throw ArgumentError(prefix, "rows is damaged: it repeats a row or names none");
    }
    const at::Tensor buckets = slots.floor_divide(kBucket);
    const Listing listing = {pick(whole("ids").flatten(), slots).to(device_),
                             pick(tables_of_buckets(whole("offsets")), buckets).to(device_),
                             pick(weight, rows).to(table.dtype)};
    table.seed = whole("seed").item<int64_t>();
    table.version = (whole("lookups") + whole("steps")).item<int64_t>();
    table.digest = digest_of(listing.ids, listing.tables, listing.rows);
    held.fill(listing, held.table->room());
  }

  // What the package's names have before the delta's, as a scorer's have before its ranker's.
  std::string outer_prefix(const Delta& delta) const {
    std::set<std::string> own;
    for (const Table& table : manifest_.tables) {
      own.insert(table.prefixes.begin(), table.prefixes.end());
    }
    std::optional<std::string> best;
    for (const std::string& prefix : delta.changes.empty() ? decltype(own)() : own) {
      const std::string& key = delta.changes.begin()->first;
      if (!("." + prefix).ends_with("." + key)) continue;
      const std::string outer = prefix.substr(0, prefix.size() - key.size());
      auto is_own = [&](const auto& change) { return own.contains(outer + change.first); };
      if (std::ranges::all_of(delta.changes, is_own) && !(best && best->size() <= outer.size())) {
        best = outer;
      }
    }
    return best.value_or("");
  }

  // The change of each table.
  std::vector<Change> matched(Delta delta, const std::string& outer,
                              const std::string& path) const {
    std::vector<Change> changes;
    for (const Held& held : held_) {
      const Table& table = held.described;
      const auto found = std::ranges::find_if(delta.changes, [&](const auto& change) {
        return std::ranges::count(table.prefixes, outer + change.first);
      });
      if (found == delta.changes.end()) {
        throw DeltaError(path, " is from another model: it lacks the table ", held.name());
      }
      const Change& change = changes.emplace_back(delta.changes.extract(found).mapped());
      const at::Tensor& rows = change.listing.rows;
      if (change.seed != table.seed || change.names != table.names || rows.size(1) != table.dim) {
        throw DeltaError(path, " is from another table than the package's ", held.name());
      }
      if (rows.scalar_type() != table.dtype) {
        throw DeltaError(path, " has rows in ", dtype_name(rows.scalar_type()),
                         ", but the package's ", held.name(), " is in ", dtype_name(table.dtype),
                         "; give the DeltaWriter that dtype");
      }
    }
    if (!delta.changes.empty()) {
      const std::string& key = delta.changes.begin()->first;
      throw DeltaError(path, " has the table '", key.substr(0, key.size() - 1),
                       "', which the package ",
                       manifest_.format > 2 ? "lacks" : "cannot change; build it again");
    }
    return changes;
  }

  std::function<void()> planned(Held& held, const Change& change, const std::string& path) const {
    const Table old = held.described;
    // A trainer that has gone back to a checkpoint writes a whole table of a lower version.
    if (change.until < old.version && (change.since || !written_)) {
      throw DeltaError(path, " is out of order: its table ", held.name(), " is at version ",
                       change.until, ", but the package's is already at ", old.version);
    }
    held.described.version = change.until, held.described.digest = change.digest;
    if (!change.since) {
      held.fill(change.listing, held.table->room());
      return {};
    }
    if (*change.since > old.version) {
      throw DeltaError(path, " is out of order: its table ", held.name(), " starts from version ",
                       *change.since, ", but the package's is at ", old.version,
                       "; apply the deltas before it, or a whole one");
    }
    const auto& [ids, tables, rows] = change.listing;
    const Listing listing = {ids.to(device_), tables.to(device_), rows};
    const at::Tensor slots = held.table->find(listing);
    const uint64_t touched = held.table->digest(listing, slots);
    if (touched + change.untouched != static_cast<uint64_t>(old.digest)) {
      throw DeltaError(path, " does not follow from the package's rows: its table ", held.name(),
                       " is from another run, or a delta before it is missing; apply a whole one");
    }
    auto commit = held.table->planned(listing, slots);
    if (!commit) held.table = std::make_shared<ServedTable>(held.table->grown(listing, slots));
    return commit;
  }

  const Manifest& manifest_;
  torch::inductor::AOTIModelPackageLoader& loader_;
  c10::Device device_;
  std::set<std::string> compiled_;
  std::vector<Held> held_;
  // Torch never lets go of a tensor that it is lent. So these stay, and their memory changes.
  Constants aliases_;
  int64_t written_ = 0;
};

}  // namespace opsreg::detail
