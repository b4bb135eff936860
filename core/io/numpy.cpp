// NumPy's .npy and .npz files, as numpy.lib.format describes them: a magic string, a version, the length of the header,
// the header (a Python dict of `descr`, `fortran_order` and `shape`), and the data.

#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/io/python.h>
#include <tensordict/core/io/utf32.h>
#include <tensordict/core/io/zip.h>
#include <tensordict/core/numpy.h>
#include <tensordict/core/storage/storage.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/raw_memory.h>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include <fcntl.h>

#include <array>
#include <charconv>
#include <cstring>
#include <limits>
#include <list>

namespace tensordict {
namespace detail {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr std::string_view kBatchComment = "tensordict batch_size ";
/// Follows that if a name has a dot of its own. For each dot in the arrays' names, "/" nests and "." does not.
constexpr std::string_view kDotsComment = " dots=";
/// Comes last if a dimension has a name: a JSON object whose "names" lists them.
constexpr std::string_view kNamesComment = " dims=";

std::string mark_dots(const TensorDict& td) {
  std::string marks;
  for (const Key& key : td.keys(Scope::Leaves)) {
    for (std::size_t i = 0; i < key.size(); ++i) {
      marks.append(i > 0 ? "/" : "").append(static_cast<std::size_t>(std::ranges::count(key[i], '.')), '.');
    }
  }
  return marks;
}

TensorDict nest_as_marked(const std::vector<NamedTensor>& arrays, std::string_view marks) {
  TensorDict td({}, {});
  std::size_t next = 0;
  for (const auto& [name, tensor] : arrays) {
    std::vector<std::string> path(1);
    for (const char letter : name) {
      if (letter == '.' && (next >= marks.size() || marks[next] == '/')) {
        path.emplace_back();
      } else {
        path.back() += letter;
      }
      if (letter == '.') ++next;
    }
    if (td.contains(Key(path))) fail<IoError>("two tensors are named ", quote(name));
    td.set(Key(path), tensor);
  }
  return td;
}

constexpr auto kNumpyTypes = std::to_array<std::pair<std::string_view, at::ScalarType>>({{"b1", at::kBool},
                                                                                         {"i1", at::kChar},
                                                                                         {"u1", at::kByte},
                                                                                         {"i2", at::kShort},
                                                                                         {"u2", at::kUInt16},
                                                                                         {"i4", at::kInt},
                                                                                         {"u4", at::kUInt32},
                                                                                         {"i8", at::kLong},
                                                                                         {"u8", at::kUInt64},
                                                                                         {"f2", at::kHalf},
                                                                                         {"f4", at::kFloat},
                                                                                         {"f8", at::kDouble},
                                                                                         {"c8", at::kComplexFloat},
                                                                                         {"c16", at::kComplexDouble}});

struct NpyHeader {
  std::size_t size = 0;  // with all that precedes it
  std::string descr{};
  std::optional<at::ScalarType> dtype{};  // nothing for objects, bytes, dates and records
  int64_t text_width = 0;                 // for texts, which are stored as that many int32
  bool fortran_order = false;
  Shape shape{};
};

/// The text of a Python value after `'name':`, up to the first of `ends`.
std::string_view python_field(std::string_view dict, std::string_view name, std::string_view ends) {
  const std::size_t key = dict.rfind(c10::str('\'', name, '\''));
  const std::size_t start = key == std::string_view::npos ? key : dict.find_first_not_of(": ", key + name.size() + 2);
  const std::size_t end = start == std::string_view::npos ? start : dict.find_first_of(ends, start + 1);
  if (end == std::string_view::npos) fail<IoError>("its header has no ", quote(name));
  return dict.substr(start, end - start);
}

Shape python_shape(std::string_view tuple) {
  std::string sizes(tuple.substr(1));
  std::erase_if(sizes, [](char letter) { return letter == ' ' || letter == 'L'; });  // Python 2 wrote 3L.
  if (sizes.ends_with(',')) sizes.pop_back();
  return json_shape(parse_json_object("{\"shape\":[" + sizes + "]}").value.at("shape"), "its header");
}

/// `read` gives the next bytes of a file of `size`, which must hold the whole array if that is a tensor.
NpyHeader read_npy_header(std::size_t size, const std::function<void(std::span<std::byte>)>& read) {
  constexpr std::size_t kMostBytes = 1 << 20;
  NpyHeader header;
  const auto take = [&](std::size_t count) {
    if (count > std::min(size - header.size, kMostBytes)) fail<IoError>("its header is cut short or too long");
    std::string bytes(count, '\0');
    read(std::as_writable_bytes(std::span(bytes)));
    header.size += count;
    return bytes;
  };
  const std::string start = size < 8 ? "" : take(8);
  if (!start.starts_with(kNpyMagic)) fail<IoError>("it is not a NumPy array");
  if (start[6] < 1 || start[6] > 3)
    fail<IoError>("it has format version ", +start[6], ", and this release reads 1 to 3");
  const std::string length = take(start[6] == 1 ? 2 : 4);
  std::uint32_t count = 0;
  std::memcpy(&count, length.data(), length.size());
  const std::string dict = take(count);

  const std::string_view descr = python_field(dict, "descr", "'");
  header.descr = descr.starts_with('\'') ? descr.substr(1) : "records";
  for (const auto& [code, dtype] : kNumpyTypes) {
    if (header.descr.find_first_of("<>|=") == 0 && header.descr.substr(1) == code) header.dtype = dtype;
  }
  if (header.descr.starts_with("<U") || header.descr.starts_with(">U")) {
    std::from_chars(header.descr.data() + 2, header.descr.data() + header.descr.size(), header.text_width);
    if (header.text_width > 0) header.dtype = at::kInt;
  }
  if (!header.dtype) return header;
  header.fortran_order = python_field(dict, "fortran_order", ", }") == "True";
  header.shape = python_shape(python_field(dict, "shape", ")"));
  if (header.fortran_order) std::ranges::reverse(header.shape);
  if (header.text_width > 0) header.shape.push_back(header.text_width);
  if (const std::size_t needed = byte_count(header.shape, *header.dtype, "its header"); needed > size - header.size) {
    fail<IoError>("it is cut short: ", at::IntArrayRef(header.shape), " ", dtype_name(*header.dtype), " takes ", needed,
                  " bytes, and it has ", size - header.size);
  }
  return header;
}

std::span<std::byte> raw_span(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()};
}

/// Makes the array of a tensor that holds the file's bytes, and that may be changed.
at::Tensor as_array(const at::Tensor& stored, const NpyHeader& header) {
  if (header.descr.starts_with('>')) {
    const std::size_t width = c10::elementSize(c10::toRealValueType(*header.dtype));
    const std::span<std::byte> bytes = raw_span(stored);
    for (std::size_t at = 0; at < bytes.size(); at += width) std::ranges::reverse(bytes.subspan(at, width));
  }
  const at::Tensor array = header.text_width > 0 ? from_utf32(stored) : stored;
  Shape order(array.dim());
  for (int64_t dim = 0; dim < array.dim(); ++dim) order[dim] = header.fortran_order ? array.dim() - 1 - dim : dim;
  return array.permute(order);
}

std::string npy_type_of(const Key& key, const at::Tensor& tensor) {
  const auto type =
      std::ranges::find(kNumpyTypes, tensor.scalar_type(), [](const auto& entry) { return entry.second; });
  if (type == kNumpyTypes.end()) {
    fail<TypeError>("save_npz: ", quote_key(key), " is ", dtype_name(tensor.scalar_type()),
                    ", which NumPy lacks; cast it first");
  }
  return c10::str(tensor.itemsize() == 1 ? '|' : '<', type->first);
}

std::string npy_header_of(const std::string& type, at::IntArrayRef sizes) {
  std::string dict = c10::str("{'descr': '", type, "', 'fortran_order': False, 'shape': (");
  for (const int64_t size : sizes) dict += std::to_string(size) + ",";
  dict += "), }";
  // The data starts at a multiple of 64.
  dict.append(63 - (kNpyMagic.size() + 4 + dict.size()) % 64, ' ') += '\n';
  return std::string(kNpyMagic) + '\1' + '\0' + static_cast<char>(dict.size() % 256) +
         static_cast<char>(dict.size() / 256) + dict;
}

}  // namespace

TensorDict read_npy(const std::filesystem::path& path) {
  const auto mapping = Mapping::of_file(path, false);
  try {
    std::size_t done = 0;
    const NpyHeader header = read_npy_header(mapping->size(), [&](std::span<std::byte> buffer) {
      std::memcpy(buffer.data(), mapping->data() + std::exchange(done, done + buffer.size()), buffer.size());
    });
    if (!header.dtype) {
      fail<IoError>("it holds ", header.descr == "|O" ? "pickled objects, which are never read" : quote(header.descr),
                    "; save arrays of numbers, with numpy.savez for several");
    }
    return nest_at_dots(
        {{path.stem().string(), as_array(tensor_in(mapping, header.size, header.shape, *header.dtype), header)}});
  } catch (const IoError& error) {
    fail<IoError>(path.string(), ": ", error.what());
  }
}

TensorDict read_npz(const std::filesystem::path& path, std::vector<std::string>& skipped) {
  const Descriptor readable(path, O_RDONLY | O_NONBLOCK);  // for the system's own words
  std::vector<NamedTensor> arrays;
  std::string member;
  try {
    std::string comment = read_zip(path, [&](const ZipMember& file) {
      member = quote(file.name) + ": ";
      const bool is_array = file.name.ends_with(".npy");
      const std::string name = file.name.substr(0, file.name.size() - (is_array ? 4 : 0));
      const NpyHeader header = is_array ? read_npy_header(file.size, file.read) : NpyHeader();
      if (!header.dtype) return skipped.push_back(name);
      if (file.size >= kBytesWorthChecking)
        check_memory(static_cast<double>(file.size), path.string() + ": " + quote(name));
      const at::Tensor stored = at::empty(header.shape, *header.dtype);
      if (header.size + stored.nbytes() != file.size) fail<IoError>("it is longer than its array");
      if (stored.numel() > 0) file.read(raw_span(stored));
      arrays.push_back({name, as_array(stored, header)});
    });
    member.clear();
    if (!comment.starts_with(kBatchComment)) return nest_at_dots(arrays);
    Json level = Json::object();
    if (const std::size_t names = comment.find(kNamesComment); names != std::string::npos) {
      level = parse_json_object(comment.substr(names + kNamesComment.size())).value;
      comment.resize(names);
    }
    const std::size_t dots = comment.find(kDotsComment);
    TensorDict td = dots == std::string::npos
                        ? nest_at_dots(arrays)
                        : nest_as_marked(arrays, std::string_view(comment).substr(dots + kDotsComment.size()));
    td.set_batch_size(python_shape(" " + comment.substr(0, dots).substr(kBatchComment.size())));
    if (const DimNames names = read_dim_names(level, "names", td.batch_size()); !names.empty()) td.set_names(names);
    return td;
  } catch (const ConfigError&) {
    throw;
  } catch (const Error& error) {
    fail<IoError>(path.string(), ": ", member, error.what());
  }
}

}  // namespace detail

void save_npz(const TensorDict& td, const std::filesystem::path& path) {
  using namespace detail;
  const at::NoGradGuard no_grad;
  const TensorDict dense = td.contiguous();
  const TensorDict flat = dense.flatten_keys();
  if (flat.is_empty()) fail<IoError>("cannot write ", path.string(), ": there are no tensors");
  std::list<std::pair<std::string, at::Tensor>> kept;
  std::vector<ZipSource> files;
  for (const auto& [key, value] : flat.items()) {
    const at::Tensor& given = Access::tensor(value);
    const at::Tensor leaf = value.is_texts() ? to_utf32(given, "save_npz: " + quote_key(key)) : given;
    const std::string type = value.is_texts() ? "<U" + std::to_string(leaf.size(-1)) : npy_type_of(key, leaf);
    const bool as_it_is = leaf.is_cpu() && is_plain_memory(leaf);
    const auto& [header, tensor] = kept.emplace_back(
        npy_header_of(type, given.sizes()), as_it_is ? leaf : at::empty(leaf.sizes(), leaf.scalar_type()).copy_(leaf));
    files.push_back(
        {key.str() + ".npy", {header, {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()}}});
  }
  std::string comment(kBatchComment);
  for (const int64_t size : td.batch_size()) comment += std::to_string(size) + ",";
  if (const std::string marks = mark_dots(dense); marks.find('.') != std::string::npos) {
    comment.append(kDotsComment).append(marks);
  }
  if (td.has_names()) comment.append(kNamesComment).append(dump_json({{"names", write_dim_names(td.names())}}));
  if (comment.size() > std::numeric_limits<std::uint16_t>::max()) {
    fail<IoError>("cannot write ", path.string(),
                  ": its names do not fit the archive's comment; save it as .safetensors");
  }

  Scratch scratch(path, Scratch::Sort::File);
  try {
    write_zip(scratch.path(), files, comment);
  } catch (const IoError& error) {
    fail<IoError>("cannot write ", path.string(), ": ", error.what());
  }
  sync_path(scratch.path(), path);
  scratch.publish();
}

}  // namespace tensordict
