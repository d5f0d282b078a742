"""`mpsoftmax convert`: class weights from and to other programs' files."""
