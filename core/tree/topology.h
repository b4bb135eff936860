#pragma once

#include <tensordict/core/tree/labels.h>

#include <limits>

namespace tensordict::detail {

/// A node's place in the tree's tensors.
using Row = std::int32_t;
constexpr Row kNoRow = -1;
constexpr int64_t kMaxNodes = std::numeric_limits<Row>::max();

/// An id is `generation << 32 | row`, where the generation counts how often the row has been freed.
constexpr int64_t kRowMask = 0xffffffff;

/// The shape of a tree: which rows are in use, and how they are linked. Callers pass only rows that are in use.
class Topology {
 public:
  /// One root in row 0.
  Topology();
  /// For loading: rows of these generations, all free but the root. Call `add_at` for the others, then
  /// `find_free_rows`.
  Topology(const std::vector<std::uint32_t>& generations, Row root);

  Row root() const { return root_; }
  int64_t size() const { return size_; }
  /// All rows from here on have never been used.
  int64_t rows_touched() const { return std::ssize(stamps_); }
  void reserve(int64_t rows);
  static constexpr double bytes_in_a_row() { return sizeof(Link) + sizeof(std::uint32_t); }
  /// The memory that is reserved, apart from long names.
  std::size_t bytes() const;

  bool contains(NodeId id) const {
    // A free row's stamp is above, and a negative id's upper half below, every generation.
    return (id & kRowMask) < rows_touched() && int64_t{stamps_[id & kRowMask]} == id >> 32;
  }
  /// Ids below this are nodes, which can be told without reading `stamps_` at random. It is 0 once a row has been
  /// freed.
  int64_t plain_ids() const { return has_freed_ ? 0 : size_; }
  static Row row_of(NodeId id) { return static_cast<Row>(id & kRowMask); }
  NodeId id_of(Row row) const { return row == kNoRow ? kNoNode : int64_t{stamps_[row]} << 32 | row; }
  std::uint32_t generation(Row row) const { return stamps_[row] & ~kFree; }

  Row parent(Row row) const { return links_[row].parent; }
  Row first_child(Row row) const { return links_[row].first_child; }
  Row next_sibling(Row row) const { return links_[row].next; }
  int64_t depth(Row row) const { return links_[row].level - links_[root_].level; }
  PackedLabel packed_label(Row row) const { return links_[row].label(); }
  Label label(Row row) const { return pool_.unpack(packed_label(row)); }

  /// The child with a label, or `kNoRow`.
  Row find_child(Row parent, const Label& label) const { return find_packed(parent, pool_.find(label)); }

  struct Reached {
    Row row;
    std::uint32_t names;  // How many were followed.
  };
  /// Goes from child to child for as long as there is one with the next name.
  Reached follow(Row row, c10::ArrayRef<std::string> names) const {
    const Link* links = links_.data();
    const Link* link = links + row;
    const std::string* name = names.begin();
    for (; name != names.end(); ++name) {
      // Most steps are by a short name to one of a few children, which takes no call to find.
      Row child = name->size() <= PackedLabel::kLongest && !link->wide ? link->first_child : kNoRow;
      if (child != kNoRow) [[likely]] {
        const PackedLabel label = PackedLabel::of_short(*name);
        while (child != kNoRow && !links[child].has(label)) child = links[child].next;
      }
      if (child == kNoRow) [[unlikely]] {
        child = find_packed(row, pool_.find(*name));
        if (child == kNoRow) break;
      }
      row = child;
      link = links + child;
    }
    return {row, static_cast<std::uint32_t>(name - names.begin())};
  }

  /// The row after `row` in a depth-first walk of the subtree at `top`, or `kNoRow`.
  Row next_within(Row top, Row row) const {
    if (first_child(row) != kNoRow) return first_child(row);
    while (row != top && next_sibling(row) == kNoRow) row = parent(row);
    return row == top ? kNoRow : next_sibling(row);
  }

  /// Adds a last child, whose label is not taken.
  Row add(Row parent, const Label& label);
  void add_at(Row row, Row parent, const Label& label);
  void find_free_rows();
  /// Frees a subtree other than the whole.
  void erase(Row top);
  void reroot(Row row);

 private:
  static constexpr std::uint32_t kFree = std::uint32_t{1} << 31;
  /// A parent with more children than this has them in `table_`.
  static constexpr int kScanned = 16;

  struct Link {
    int64_t code = 0;
    Row parent = kNoRow;
    Row first_child = kNoRow;
    Row next = kNoRow;        // The next sibling, or the next free row.
    Row previous = kNoRow;    // For a first child, the last.
    std::uint32_t level = 0;  // One more than the parent's, so that `reroot` need not renumber. It may wrap.
    std::uint8_t sort = PackedLabel::kInteger;
    bool wide = false;

    PackedLabel label() const { return {code, sort}; }
    bool has(PackedLabel other) const { return code == other.code && sort == other.sort; }
  };

  Row find_packed(Row parent, PackedLabel label) const;
  void unlink(Row row);
  void free_subtree(Row top);
  bool has_many_children(Row parent) const;

  std::size_t home_of(Row parent, PackedLabel label) const;
  /// The slot that holds the child, or the empty one where it would go.
  std::size_t slot_of(Row parent, PackedLabel label) const;
  void enter_in_table(Row row);
  void remove_from_table(Row row);

  std::vector<Link> links_;
  std::vector<std::uint32_t> stamps_;  // Generations, with `kFree`. Apart from the links, so that checks stay in cache.
  std::vector<Row> table_;             // By parent and label, with linear probing; at most half full.
  std::size_t table_size_ = 0;
  LabelPool pool_;
  Row root_ = 0;
  Row first_free_ = kNoRow;
  int64_t size_ = 1;
  bool has_freed_ = false;
};

}  // namespace tensordict::detail
