// Random edits, made both to a Tree and to a tree of pointers.

#include <catch2/catch_test_macros.hpp>

#include <random>

#include "sample.h"
#include "support/files.h"

namespace tensordict::testing::tree_edits_test {

namespace {

struct Pointed {
  NodeId id;
  std::string label;
  int64_t number;
  Pointed* parent;
  std::vector<std::unique_ptr<Pointed>> children{};

  Pointed* find(const std::string& name) const {
    const auto found = std::ranges::find(children, name, [](const auto& child) { return child->label; });
    return found != children.end() ? found->get() : nullptr;
  }
  std::unique_ptr<Pointed> cut_off() {
    const auto place = std::ranges::find(parent->children, this, &std::unique_ptr<Pointed>::get);
    std::unique_ptr<Pointed> self = std::move(*place);
    std::exchange(parent, nullptr)->children.erase(place);
    return self;
  }
  void list(std::vector<Pointed*>& nodes) {
    nodes.push_back(this);
    for (const auto& child : children) child->list(nodes);
  }
};

class Editor {
 public:
  explicit Editor(unsigned seed) : random_(seed) {}

  void edit() {
    const std::vector<Pointed*> nodes = all();
    // Favouring the first nodes gives some parents more children than are scanned.
    Pointed& node = *nodes[below(2) == 0 ? below(std::min<int64_t>(3, std::ssize(nodes))) : below(std::ssize(nodes))];
    Pointed& any = *nodes[below(std::ssize(nodes))];
    const int64_t choice = below(1000);
    if (choice < 500) {
      add_one(node);
    } else if (choice < 600) {
      add_several(node);
    } else if (choice < 700) {
      any.number = below(1000);
      tree_.scatter_(longs({any.id}), numbered(any.number));
    } else if (choice < 750) {
      node.number += 3;
      any.number += 4;
      tree_.scatter_add_(longs({node.id, any.id}), numbered(longs({3, 4})));
    } else if (choice < 990 && any.parent != nullptr) {
      tree_.erase(any.id);
      forget(any.cut_off());
    } else if (choice < 993 && node.parent != nullptr) {
      tree_.reroot(node.id);
      forget(std::exchange(root_, node.cut_off()));
    } else if (choice < 997) {
      tree_.reserve(tree_.capacity() + 20);
    } else {
      save(tree_, dir_ / "tree.safetensors");
      tree_ = load_tree(dir_ / "tree.safetensors");
    }
  }

  void compare() {
    std::vector<int64_t> ids;
    std::vector<int64_t> numbers;
    std::vector<int64_t> leaves;
    Keys paths;
    bool links_agree = true;
    for (const Pointed* node : all()) {
      ids.push_back(node->id);
      numbers.push_back(node->number);
      if (node->children.empty()) leaves.push_back(node->id);
      std::vector<std::string> path{"stats", "n"};
      for (const Pointed* up = node; up->parent != nullptr; up = up->parent) path.insert(path.begin(), up->label);
      paths.emplace_back(path);
      std::vector<NodeId> children;
      children.reserve(node->children.size());
      for (const auto& child : node->children) children.push_back(child->id);
      links_agree &= tree_.children(node->id) == children && tree_.depth(node->id) == std::ssize(path) - 2 &&
                     tree_.parent(node->id) == (node->parent != nullptr ? node->parent->id : kNoNode) &&
                     (node->parent == nullptr || tree_.label(node->id).value_or(0).str() == node->label);
      widest_ = std::max(widest_, children.size());
    }
    REQUIRE(links_agree);
    REQUIRE(tree_.size() == std::ssize(ids));
    REQUIRE(list_of(tree_.nodes()) == ids);
    REQUIRE(list_of(tree_.leaves()) == leaves);
    REQUIRE(equal(tree_.gather(longs(ids)), numbered(longs(numbers))));
    REQUIRE(list_of(tree_.root().get_multiple_items(paths)) == numbers);
    REQUIRE(std::ranges::none_of(erased_, [&](NodeId id) { return tree_.contains(id); }));
  }

  std::size_t widest() const { return widest_; }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  std::vector<Pointed*> all() const {
    std::vector<Pointed*> nodes;
    root_->list(nodes);
    return nodes;
  }

  void forget(const std::unique_ptr<Pointed>& top) {
    std::vector<Pointed*> nodes;
    top->list(nodes);
    for (const Pointed* node : nodes) erased_.push_back(node->id);
  }

  void add_one(Pointed& parent) {
    // Integers, and names of every length on both sides of what is packed.
    const std::string label =
        std::string(below(3) == 0 ? 0 : below(10), below(2) == 0 ? 'x' : '0') + std::to_string(below(24) - 4);
    const int64_t number = below(1000);
    if (parent.find(label) != nullptr || tree_.size() == tree_.capacity()) {
      REQUIRE_THROWS_AS(tree_.add_child(parent.id, label, numbered(number)), TreeError);
      return;
    }
    const NodeId id = tree_.add_child(parent.id, label, numbered(number));
    parent.children.push_back(std::make_unique<Pointed>(Pointed{id, label, number, &parent}));
  }

  void add_several(Pointed& parent) {
    const std::vector<int64_t> labels{below(40), 40 + below(40), 80 + below(40)};
    const auto is_taken = [&](int64_t label) { return parent.find(std::to_string(label)) != nullptr; };
    if (std::ranges::any_of(labels, is_taken) || tree_.size() + 3 > tree_.capacity()) {
      REQUIRE_THROWS_AS(tree_.add_children(parent.id, longs(labels), numbered(longs(labels))), TreeError);
      return;
    }
    const std::vector<NodeId> ids = list_of(tree_.add_children(parent.id, longs(labels), numbered(longs(labels))));
    for (std::size_t i = 0; i < ids.size(); ++i) {
      parent.children.push_back(
          std::make_unique<Pointed>(Pointed{ids[i], std::to_string(labels[i]), labels[i], &parent}));
    }
  }

  std::mt19937 random_;
  TempDir dir_;
  Tree tree_{numbered(0), 60};
  std::unique_ptr<Pointed> root_ = std::make_unique<Pointed>(Pointed{tree_.root().id(), "", 0, nullptr});
  std::vector<NodeId> erased_;
  std::size_t widest_ = 0;
};

}  // namespace

TEST_CASE("long random edit sequences agree with a tree of pointers") {
  for (unsigned seed = 0; seed < 4; ++seed) {
    Editor editor(seed);
    for (int step = 1; step <= 4000; ++step) {
      CAPTURE(seed, step);
      editor.edit();
      if (step % 20 == 0) editor.compare();
    }
    CHECK(editor.widest() > 16);
  }
}

}  // namespace tensordict::testing::tree_edits_test
