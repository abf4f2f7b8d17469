# awk -v folder=FOLDER -f extract.awk PAGES...: writes each block that opens with "```cpp NAME" to
# FOLDER/NAME.inc. A NAME that is a path quotes that file, and has its slashes turned into colons.
/^```/ {
  if (file != "") close(file)
  file = ""
  if ($1 != "```cpp") next
  if (NF != 2) { print FILENAME ":" FNR ": this block needs a name"; exit 1 }
  name = $2
  gsub("/", ":", name)
  file = folder "/" name (name == $2 ? ".inc" : "." ++quotes ".quote")
  if (name == $2 && seen[name]++) { print FILENAME ":" FNR ": a second " name; exit 1 }
  next
}
file != "" { print >file }
