"""Resolve settings to an engine's config, with no worker started."""


def configured(folder, **settings):
    from vllm import EngineArgs

    return EngineArgs(str(folder), skip_tokenizer_init=True, **settings).create_engine_config()


def resolved(folder, flags):
    """From the flags of `vllm serve`."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args([*flags, "--distributed-executor-backend=mp"])
    args.model, args.skip_tokenizer_init = str(folder), True
    return AsyncEngineArgs.from_cli_args(args).create_engine_config()
