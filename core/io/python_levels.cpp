#include <tensordict/core/io/python.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/uneven.h>

#include <ATen/ops/tensor.h>

namespace tensordict::detail {
namespace {

using at::indexing::TensorIndex;

/// `child`, changed if need be so that a level with this batch size can hold it, or each of its rows.
TensorDict fit_child(TensorDict child, at::IntArrayRef batch) {
  const std::optional<int64_t> dim = uneven_dim(child);
  if (!dim) {
    if (child.dim() < std::ssize(batch) && starts_with(batch, child.batch_size()))
      return child.copy().set_batch_size(batch);
    return child;
  }
  if (*dim < std::ssize(batch)) return child;
  std::vector<Item> members;
  for (const TensorDict& member : child.unbind(*dim)) members.push_back({std::to_string(members.size()), member});
  return fit_child(make_level(std::move(members), child.batch_size().slice(0, *dim)), batch);
}

/// Python lets a child rename the `dims` dimensions that it shares. Here they take `names`, or the first child's.
DimNames agree_on_names(const std::vector<Item>& items, std::size_t dims, DimNames names) {
  for (const auto& [key, value] : items) {
    const DimNames own = value.is_leaf() ? DimNames() : Access::nested(value)->dim_names();
    if (names.empty()) {
      names = resize_names(own, dims);
    } else if (!own.empty()) {
      value.tensordict().set_names(replace_front(own, own.size(), names));
    }
  }
  return names;
}

int64_t json_integer(const Json& number) {
  if (!number.is_number_integer()) fail<IoError>("an index or a dimension is not an integer");
  return number.get<int64_t>();
}

std::vector<int64_t> json_integers(const Json& list) {
  std::vector<int64_t> numbers;
  for (const Json& number : list) numbers.push_back(json_integer(number));
  return numbers;
}

/// The contents of `["tag", contents]`, as which Python writes a container; null for anything else.
const Json* tagged(const Json& item, const char* tag) {
  return item.is_array() && item.size() >= 2 && item[0] == tag ? &item[1] : nullptr;
}

/// Nested lists of integers or of flags.
class IndexList {
 public:
  static at::Tensor parse(const Json& lists) {
    IndexList list;
    list.add(lists, 0);
    return at::tensor(list.numbers_, at::kLong).view(list.shape_).to(list.is_mask_ ? at::kBool : at::kLong);
  }

 private:
  void add(const Json& item, std::size_t dim) {
    if (const Json* list = tagged(item, "list")) return add(*list, dim);
    if (item.is_array() && dim == shape_.size() && numbers_.empty()) shape_.push_back(std::ssize(item));
    if (item.is_array() ? dim == shape_.size() || shape_[dim] != std::ssize(item) : dim != shape_.size()) {
      fail<IoError>("the lists of an index differ in length");
    }
    if (!item.is_array()) {
      is_mask_ = item.is_boolean();
      numbers_.push_back(is_mask_ ? int64_t{item.get<bool>()} : json_integer(item));
      return;
    }
    for (const Json& inner : item) add(inner, dim + 1);
  }

  std::vector<int64_t> numbers_;
  Shape shape_;
  bool is_mask_ = false;
};

TensorIndex parse_index_item(const Json& item) {
  if (item.is_null()) return at::indexing::None;
  if (item.is_boolean()) return item.get<bool>();
  if (item == Json::array({"ellipsis"})) return at::indexing::Ellipsis;
  if (const Json* numbers = tagged(item, "tensor")) return IndexList::parse(*numbers);
  if (tagged(item, "list") != nullptr) return IndexList::parse(item);
  const Json* bounds = tagged(item, "slice") != nullptr ? tagged(item, "slice") : tagged(item, "range");
  if (bounds == nullptr || !bounds->is_object()) return json_integer(item);
  const auto bound = [&](const char* name) -> std::optional<c10::SymInt> {
    const Json number = bounds->value(name, Json());
    if (number.is_null()) return std::nullopt;
    // A range counts its negative numbers one by one, and a slice does not.
    if (item[0] == "range" && json_integer(number) < 0) fail<IoError>("a range with a negative bound is not read");
    return std::max(json_integer(number), c10::SymInt::min_representable_int());
  };
  if (bound("step") == 0) fail<IoError>("a slice has the step 0");
  return at::indexing::Slice(bound("start"), bound("stop"), bound("step"));
}

std::vector<TensorIndex> parse_index(const Json& index) {
  const Json* items = tagged(index, "tuple");
  // Older releases write a tuple without its tag.
  if (index.is_array() && (index.empty() || !index[0].is_string())) items = &index;
  if (items == nullptr) return {parse_index_item(index)};
  std::vector<TensorIndex> parsed;
  for (const Json& item : *items) parsed.push_back(parse_index_item(item));
  return parsed;
}

}  // namespace

Json write_dim_names(const DimNames& names) {
  Json list;
  for (const std::string& name : names) list.push_back(name.empty() ? Json() : Json(name));
  return list;
}

DimNames read_dim_names(const Json& level, const char* field, at::IntArrayRef batch) {
  const auto list = level.find(field);
  if (list == level.end() || !list->is_array()) return {};
  if (list->size() != batch.size()) fail<IoError>("there are ", list->size(), " names for batch size ", batch);
  DimNames names;
  for (const Json& name : *list) {
    // Python lets any value be a name, and a lazy stack repeat one.
    const bool is_new = name.is_string() && std::ranges::count(names, name.get_ref<const std::string&>()) == 0;
    names.push_back(is_new ? name.get<std::string>() : std::string());
  }
  return resize_names(std::move(names), batch.size());
}

TensorDict make_level(std::vector<Item> items, at::IntArrayRef batch, DimNames names) {
  std::optional<int64_t> dim;
  for (auto& [key, value] : items) {
    if (!value.is_leaf()) value = fit_child(value.tensordict(), batch);
    check_fits(Context("load"), key[0], value, batch);
    if (!dim && !value.is_leaf()) dim = uneven_dim(value.tensordict());
  }
  names = agree_on_names(items, batch.size(), std::move(names));
  const auto named = [&](TensorDict level) { return names.empty() ? level : level.set_names(names); };
  if (!dim) return named({items, batch});
  Shape member_batch(batch);
  member_batch.erase(member_batch.begin() + *dim);
  std::vector<std::vector<Item>> rows(batch[*dim]);
  for (const auto& [key, value] : items) {
    const std::vector<TensorDict> pieces =
        value.is_leaf() ? std::vector<TensorDict>() : value.tensordict().unbind(*dim);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      rows[i].push_back({key, value.is_leaf() ? Value(Access::tensor(value).select(*dim, i)) : pieces[i]});
    }
  }
  std::vector<TensorDict> members;
  members.reserve(rows.size());
  for (std::vector<Item>& row : rows) members.push_back(make_level(std::move(row), member_batch));
  return named(lazy_stack(members, *dim));
}

TensorDict make_stack(std::vector<TensorDict> members, int64_t dim, const std::string& dim_name) {
  Shape common(members[0].batch_size());
  for (const TensorDict& member : members)
    common.erase(std::ranges::mismatch(common, member.batch_size()).in1, common.end());
  for (TensorDict& member : members) {
    if (member.kind() == Kind::Plain && std::ssize(common) >= dim) member.set_batch_size(common);
  }
  TensorDict stacked = lazy_stack(members, dim);
  static_cast<LazyStackStorage&>(storage_of(stacked)).set_stack_dim_name(dim_name);
  return stacked;
}

TensorDict make_view(const TensorDict& source, const Json& meta) {
  if (meta.contains("index")) return source.sub(parse_index(meta["index"]));
  const Json& op = json_member(meta, "custom_op", Json::value_t::string, "a view");
  const Json& arguments = json_member(meta, "custom_op_kwargs", Json::value_t::object, "a view");
  const auto argument = [&](const char* name) { return arguments.value(name, Json()); };
  if (op == "view") return source.view(json_integers(argument("size")));
  if (op == "permute") return source.permute(json_integers(argument("dims")));
  if (op == "transpose") return source.transpose(json_integer(argument("dim0")), json_integer(argument("dim1")));
  if (op == "unsqueeze") return source.unsqueeze(json_integer(argument("dim")));
  if (op == "squeeze") return arguments.empty() ? source.squeeze() : source.squeeze(json_integer(argument("dim")));
  fail<IoError>("the view ", op.dump(), " is unknown");
}

}  // namespace tensordict::detail
