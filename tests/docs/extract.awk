# awk -v folder=FOLDER -f extract.awk PAGES...: writes each block that opens with "```cpp NAME" to
# FOLDER/NAME.inc. A NAME that is a path quotes that file, and has its slashes turned into colons.
#
# The API reference has four more kinds of block. "example" is the body of a function, and
# "definitions" stands outside functions; both go to FOLDER/reference.examples. "signature" and
# "members" are not compiled: .ci/public_names.py compares them with the headers.
BEGIN { examples = folder "/reference.examples" }
/^```/ {
  if (in_function) print "}" >examples
  if (file != "" && file != examples) close(file)
  file = ""
  in_function = 0
  if ($1 != "```cpp") next
  if (FILENAME ~ /docs\/api\//) {
    if ($2 == "signature" || $2 == "members") next
    if ($2 == "example" || $2 == "definitions") {
      file = examples
      in_function = $2 == "example"
      if (in_function) print "auto example_" ++functions "() {" >file
      print "#line " FNR + 1 " \"" FILENAME "\"" >file
      next
    }
  }
  if (NF != 2) { print FILENAME ":" FNR ": this block needs a name"; exit 1 }
  name = $2
  gsub("/", ":", name)
  file = folder "/" name (name == $2 ? ".inc" : "." ++quotes ".quote")
  if (name == $2 && seen[name]++) { print FILENAME ":" FNR ": a second " name; exit 1 }
  next
}
file != "" { print >file }
