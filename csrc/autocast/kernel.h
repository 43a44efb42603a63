// The kernel on our autocast key. It casts what the policy lists, and shows every write to the
// cache.
#pragma once

namespace torchext::autocast {

// Claims the key and registers the kernel. Throws if the key is taken.
void install();

}  // namespace torchext::autocast
