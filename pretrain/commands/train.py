from pretrain.commands import Command
from pretrain.config.flags import Flags
from pretrain.train import train

COMMAND = Command("Pretrain a model under --checkpoint_dir, or resume --load_checkpoint_dir.", Flags, train)
