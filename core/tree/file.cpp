// A tree as a tensordict on disk. docs/trees.md describes the format.

#include <tensordict/core/io.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/tree/state.h>

#include <ATen/ops/scalar_tensor.h>

namespace tensordict {

using namespace detail;

namespace {

constexpr int64_t kVersion = 1;

/// A list of numbers in a loaded file.
template <class T>
class Column {
 public:
  /// Any length will do if none is given.
  Column(const TensorDict& file, const char* name, std::optional<int64_t> length = std::nullopt)
      : tensor_(as_raw(file.get(name))) {
    constexpr at::ScalarType kDtype = c10::CppTypeToScalarType<T>::value;
    if (tensor_.scalar_type() != kDtype || tensor_.dim() != 1 || size() != length.value_or(size())) {
      fail<IoError>(quote(name), " is ", dtype_name(tensor_.scalar_type()), " ", tensor_.sizes(), ", not ",
                    dtype_name(kDtype), " [", length ? std::to_string(*length) : "n", "]");
    }
  }

  int64_t size() const { return tensor_.numel(); }
  const T* data() const { return tensor_.const_data_ptr<T>(); }
  const at::Tensor& tensor() const { return tensor_; }

 private:
  at::Tensor tensor_;
};

int64_t read_number(const TensorDict& file, const char* name) {
  const at::Tensor number = file.get(name);
  if (number.scalar_type() != at::kLong || number.dim() != 0) fail<IoError>(quote(name), " is not one int64");
  return number.item<int64_t>();
}

Topology read_topology(const TensorDict& file, const Column<int64_t>& ids, int64_t capacity) {
  const Column<std::int32_t> stored(file, "generations");
  const Column<int64_t> parents(file, "parents", ids.size());
  const Column<int64_t> labels(file, "labels", ids.size());
  const Column<int64_t> lengths(file, "name_lengths", ids.size());
  const Column<std::uint8_t> names(file, "names");
  if (ids.size() == 0 || parents.data()[0] != kNoNode) fail<IoError>("the first node is not a root");
  if (stored.size() > std::min(capacity, kMaxNodes)) fail<IoError>("it has more rows than its capacity, ", capacity);
  const std::vector<std::uint32_t> generations(stored.data(), stored.data() + stored.size());
  const auto row_of = [&](NodeId id) {
    if ((id & kRowMask) >= stored.size() || int64_t{generations[id & kRowMask]} != id >> 32) {
      fail<IoError>("id ", id, " does not agree with \"generations\"");
    }
    return Topology::row_of(id);
  };

  Topology topology(generations, row_of(ids.data()[0]));
  std::string_view text(reinterpret_cast<const char*>(names.data()), names.size());
  const PlainPtr fields = as_plain_or_snapshot(file.get_tensordict("values"));
  for (int64_t i = 1; i < ids.size(); ++i) {
    const NodeId id = ids.data()[i];
    const NodeId parent = parents.data()[i];
    const int64_t length = lengths.data()[i];
    if (topology.contains(id)) fail<IoError>("node ", id, " occurs twice");
    if (!topology.contains(parent)) fail<IoError>("node ", id, " does not come after its parent, ", parent);
    if (length < 0 || length > std::ssize(text)) fail<IoError>("the name of node ", id, " is not within \"names\"");
    const Label label = length == 0 ? Label(labels.data()[i]) : Label(text.substr(0, length));
    text.remove_prefix(length);
    if (topology.find_child(Topology::row_of(parent), label) != kNoRow || fields->find(label.str()) != nullptr) {
      fail<IoError>("the label of node ", id, ", ", quote(label.str()), ", is that of a sibling or a field");
    }
    topology.add_at(row_of(id), Topology::row_of(parent), label);
  }
  topology.find_free_rows();
  return topology;
}

Tree read_tree(const TensorDict& file) {
  if (!file.contains("tree_version")) fail<IoError>("it is a tensordict, but not a saved tree");
  if (const int64_t version = read_number(file, "tree_version"); version != kVersion) {
    fail<IoError>("the tree has format version ", version, ", but this library reads version ", kVersion);
  }
  const int64_t capacity = read_number(file, "capacity");
  const Column<int64_t> ids(file, "ids");
  const TensorDict values = file.get_tensordict("values");
  if (!starts_with(values.batch_size(), {ids.size()})) {
    fail<IoError>("\"values\" has batch size ", values.batch_size(), ", but there are ", ids.size(), " nodes");
  }
  Tree tree = TreeAccess::tree(
      std::make_shared<TreeState>("capacity", storage_of(values), 1, capacity, read_topology(file, ids, capacity)));
  return tree.scatter_(ids.tensor(), values);
}

}  // namespace

void save(const Tree& tree, const std::filesystem::path& path) {
  const Topology& topology = TreeAccess::state(tree).topology;
  const Ids ids("save", tree.nodes());
  std::vector<int64_t> parents;
  std::vector<int64_t> labels;
  std::vector<int64_t> lengths;
  std::string text;
  for (const NodeId id : ids.list()) {
    const Label label = tree.label(id).value_or(0);
    const std::string name = label.is_integer() ? "" : label.str();
    parents.push_back(tree.parent(id));
    labels.push_back(label.is_integer() ? label.integer() : 0);
    lengths.push_back(std::ssize(name));
    text += name;
  }
  const at::Tensor names = allocate({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, names.mutable_data_ptr<std::uint8_t>());
  const at::Tensor generations = allocate({topology.rows_touched()}, at::kInt);
  auto* generation = generations.mutable_data_ptr<std::int32_t>();
  for (Row row = 0; row < topology.rows_touched(); ++row) {
    generation[row] = static_cast<std::int32_t>(topology.generation(row));
  }
  save(TensorDict({{"tree_version", at::scalar_tensor(kVersion, at::kLong)},
                   {"capacity", at::scalar_tensor(tree.capacity(), at::kLong)},
                   {"generations", generations},
                   {"ids", ids.tensor()},
                   {"parents", int64_tensor(parents)},
                   {"labels", int64_tensor(labels)},
                   {"name_lengths", int64_tensor(lengths)},
                   {"names", names},
                   {"values", tree.gather(ids.tensor())}},
                  {}),
       path);
}

Tree load_tree(const std::filesystem::path& path) {
  const TensorDict file = load(path);
  try {
    return read_tree(file);
  } catch (const Error& error) {
    fail<IoError>("load_tree: ", path.string(), ": ", error.what());
  }
}

}  // namespace tensordict
