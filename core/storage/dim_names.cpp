#include <tensordict/core/index/batch_index.h>
#include <tensordict/core/storage/dim_names.h>

#include <numeric>

namespace tensordict::detail {
namespace {

/// An index tensor, and the dimension that it picks from.
struct Picker {
  at::IntArrayRef sizes;
  int64_t dim;
  bool is_mask;  // which counts as of any length, so that names do not depend on its values
};

/// The origins of the `count` dimensions into which index tensors broadcast. The rules are Python's.
Origins picked_origins(const std::vector<Picker>& pickers, int64_t count) {
  Origins origins;
  Shape varies;
  for (int64_t from_end = count; from_end > 0; --from_end) {
    Shape having;
    Shape varying;
    for (const auto& [sizes, dim, is_mask] : pickers) {
      if (std::ssize(sizes) < from_end) continue;
      having.push_back(dim);
      if (is_mask || sizes[sizes.size() - from_end] != 1) varying.push_back(dim);
    }
    const Shape& sources = varying.empty() ? having : varying;
    origins.push_back(sources.size() == 1 ? sources[0] : kNewDim);
    varies.push_back(varying.empty() ? kNewDim : origins.back());
  }
  // Of several that come from one dimension, it goes to the only one that is longer than 1.
  Origins unique = origins;
  for (int64_t i = 0; i < count; ++i) {
    if (std::ranges::count(origins, origins[i]) > 1) {
      unique[i] = std::ranges::count(varies, origins[i]) == 1 ? varies[i] : kNewDim;
    }
  }
  return unique;
}

}  // namespace

Origins spliced_origins(std::size_t dims, int64_t first, std::size_t removed, std::size_t added) {
  Origins origins(dims);
  std::iota(origins.begin(), origins.end(), 0);
  origins.erase(origins.begin() + first, origins.begin() + first + removed);
  origins.insert(origins.begin() + first, added, kNewDim);
  return origins;
}

Origins origins_of(const BatchIndex& index) {
  Origins origins;
  std::vector<Picker> pickers;
  int64_t dim = 0;
  for (const BatchIndex::Step& step : index.steps()) {
    const int64_t origin = step.consumes_dim() ? dim++ : kNewDim;
    if (step.picks.defined()) {
      if (origin != kNewDim) pickers.push_back({step.picks.sizes(), origin, step.is_mask});
    } else if (step.type != BatchIndex::Step::Type::Select) {
      origins.push_back(origin);
    }
  }
  while (std::cmp_less(dim, index.source_dims())) origins.push_back(dim++);
  const Origins picked = picked_origins(pickers, std::ssize(index.shape()) - std::ssize(origins));
  origins.insert(origins.begin() + index.picks_at(), picked.begin(), picked.end());
  return origins;
}

DimNames carry_names(const DimNames& names, std::size_t dims, at::IntArrayRef origins) {
  if (names.empty()) return {};
  DimNames carried;
  for (const int64_t origin : origins) carried.push_back(origin == kNewDim ? std::string() : names[origin]);
  carried.insert(carried.end(), names.begin() + dims, names.end());
  const std::size_t count = carried.size();
  return resize_names(std::move(carried), count);
}

DimNames resize_names(DimNames names, std::size_t dims) {
  if (names.empty()) return names;
  names.resize(dims);
  if (std::ranges::all_of(names, [](const std::string& name) { return name.empty(); })) names.clear();
  return names;
}

DimNames replace_front(DimNames names, std::size_t dims, const DimNames& front) {
  names.resize(dims);
  for (std::size_t dim = 0; dim < dims; ++dim) {
    if (dim < front.size()) {
      names[dim] = front[dim];
    } else if (std::ranges::find(front, names[dim]) != front.end()) {
      names[dim].clear();
    }
  }
  return resize_names(std::move(names), dims);
}

std::string show_names(const DimNames& names) {
  std::string text;
  for (const std::string& name : names) text.append(text.empty() ? "" : ", ").append(name.empty() ? "_" : name);
  return "[" + text + "]";
}

}  // namespace tensordict::detail
