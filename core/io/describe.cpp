#include <tensordict/core/io.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/dtype.h>

#include <nlohmann/json.hpp>

namespace tensordict {

std::string describe_json(const TensorDict& td, const std::vector<std::string>& skipped) {
  using namespace detail;
  using OrderedJson = nlohmann::ordered_json;
  OrderedJson entries = OrderedJson::array();
  const auto add_partial = [&](const Storage& level, const std::vector<std::string>& above) {
    for (const std::string& name : partial_names(level)) {
      OrderedJson key = above;
      key.push_back(name);
      entries.push_back({{"key", key}, {"in_some_members", true}});
    }
  };
  const auto add_names = [](OrderedJson& description, const TensorDict& level) {
    if (level.has_names()) description["names"] = level.names();
  };
  add_partial(storage_of(td), {});
  for (const Key& key : all_keys(storage_of(td), true)) {
    const StoragePtr level = find_parent(Access::storage(td), key);
    OrderedJson entry{{"key", std::vector(key.begin(), key.end())}};
    if (const std::optional<LeafInfo> leaf = level->describe(key.back())) {
      entry["dtype"] = dtype_name(leaf->dtype);
      entry["shape"] = at::IntArrayRef(concat(level->batch(), leaf->features)).vec();
    } else {
      entry["batch_size"] = level->child(key.back())->batch().vec();
      add_names(entry, wrap(level->child(key.back())));
      add_partial(*level->child(key.back()), {key.begin(), key.end()});
    }
    entries.push_back(std::move(entry));
  }
  OrderedJson description{{"kind", kind_name(td.kind())},
                          {"batch_size", td.batch_size().vec()},
                          {"entries", entries},
                          {"skipped", skipped}};
  add_names(description, td);
  return description.dump();
}

}  // namespace tensordict
