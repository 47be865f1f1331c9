"""A Hugging Face model as a policy: how it is loaded, run over a tree of tokens, and saved.

Start with `policy`, which gives the log-probs of tokens, and `packing`, which builds the tree. The modules by job:

Loading
    config, loading        the settings; a model inspected, and then its weights read
    adapters               LoRA and other PEFT adapters
    embeddings             room for added tokens
    quantization           a frozen base in 4 or 8 bits
    precision, rounding    bf16 and fp16 weights, rounded without bias
    checkpoints            a policy read back from a checkpoint or a run folder
    classifier             a reward model
Log-probs
    policy, packing        the forward pass, over micro-batches in which each shared prefix appears once
    attention/             attention over such a tree
    scores, truncation     from logits to log-probs and entropy; what top-k and top-p keep
    rope                   where LongRoPE changes its frequencies
    parity                 whether the fast path is right for a model
Speed and memory
    kernels                which fast kernels are on; kernel_checks tries each at start-up
    forwards               replaces modules' forward functions, as fused, accumulation and quantization do
    fused, accumulation    fused norms, gates and rotations; gradients added in place
    compiler, onednn       torch.compile for small functions; a CPU's faster linear layer
    activation_arena       one block of memory for the activations that the backward pass keeps
    hardware               the machine's devices, cores and free memory
    memory, transfers      out-of-memory errors; copies to the device
Tokens
    special_tokens         which are a response's tags, and which are control tokens
    quoting                keeps a user's text from spelling a control token
Saving and sending
    weights, export        the learner's weights for an engine; the same under a checkpoint's names
    saving                 a folder that transformers or PEFT loads, with its card, stops and base_record
    standalone             the command `grpo export`
"""
