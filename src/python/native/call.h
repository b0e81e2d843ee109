#ifndef HK_PYTHON_CALL_H
#define HK_PYTHON_CALL_H

#include "argument.h"

namespace hk {

/* Fills the operation's argument struct from `fields`, and runs it. None leaves a field zero. A
 * nested struct comes from the dictionary `_struct` of an object. `launch` is a hipkv.Launch or
 * None. Returns false, and launches nothing, if the call must go through PyTorch's dispatcher
 * first. */
bool call(std::string_view name, const nb::dict &fields, nb::handle launch, bool is_dispatched);

} // namespace hk

#endif
