#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/modules.h>

namespace tensordict {

ModulePtr parse_module(const std::string& yaml, const Specs& inputs, const Registry& registry) {
  // A builder names the outermost module after its section.
  detail::ConfigNode section = detail::ConfigAccess::node(detail::parse_config(yaml, "parse_module"));
  section.name = "model";
  const Config root =
      detail::ConfigAccess::adopt({.sort = section.sort, .place = section.place, .children = {section}});
  detail::Builder builder(registry, inputs);
  return builder.build(root.child("model"), builder.role_of(root.child("model"), detail::Role::Module));
}

}  // namespace tensordict
