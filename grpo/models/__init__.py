"""A Hugging Face model as a policy: how it is loaded, run over a tree of tokens, and saved.

Start with `policy`, which gives the log-probs of tokens, and `packing`, which builds the tree. The modules by job:

Loading
    config                   the settings
    inspection, source       all but the weights, read into a `ModelSource`; with architectures, tokenizer, load_errors
    loading                  the weights
    adapters, lora_targets   LoRA and other PEFT adapters; the layers that they adapt
    embeddings               room for added tokens
    quantization             a frozen base in 4 or 8 bits
    precision, rounding      bf16 and fp16 weights, rounded without bias
    checkpoints              a policy read back from a checkpoint or a run folder
Reward models
    classifier_source        any model, read as a sequence classifier; classifier_adapters puts a saved adapter on it
    classifier_policy        its scores for the learner, over a tree or on the plain path
    classifier               its scores as a reward, in padded batches
Log-probs
    policy, packing          the forward pass, over micro-batches in which each shared prefix appears once
    inputs, positions        the ids, positions and images that the model reads of such a tree
    mixing/, attention/      the layers that mix tokens, over the tree; survey finds which a model has
    experts/, vision/        mixtures of experts; images
    head, scores             from hidden states to logits, and on to log-probs and entropy
    truncation, rope         what top-k and top-p keep; where LongRoPE changes its frequencies
    parity, widening         whether the fast path is right for a model, judged in fp32
    plain/                   the path for any other model
Speed and memory
    kernels                  which fast kernels are on; kernel_checks tries each at start-up
    forwards                 replaces modules' forward functions, as fused, accumulation and quantization do
    fused, accumulation      fused norms, gates and rotations; gradients added in place
    compiler, onednn         torch.compile for small functions; a CPU's faster linear layer
    footprint                an estimate of the activations that the backward pass keeps
    activation_arena         one block of memory for those
    hardware                 the machine's devices, cores and free memory
    memory, transfers        out-of-memory errors; copies to the device
Tokens
    special_tokens, stops    which are a response's tags, and which are control tokens; which end it
    quoting                  keeps a user's text from spelling a control token
Saving and sending
    weights, export          the learner's weights for an engine; the same under a checkpoint's names
    saving                   a folder that transformers or PEFT loads, with its card and base_record
    standalone               the command `grpo export`
"""
