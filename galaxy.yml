---
namespace: flodl
name: cluster
version: 0.1.0
readme: README.md
authors:
  - The flodl-deploy maintainers
description: Takes machines from one cluster file to a joined cluster.
license:
  - MIT
tags:
  - infrastructure
  - linux
# A clone may hold its user's keys and passwords, so all is left out but the collection. `manifest` could say
# that directly, but it needs distlib, which ansible-core does not install, and it drops the link `plugins`.
# These are fnmatch patterns, in which * also matches a slash. This key stays last: the Makefile cuts it off.
build_ignore: [
  # At the top: a name that differs at some letter from each of ours, or that is longer.
  "[!CLRfmpr]*", "p[!l]*", "pl[!au]*",
  "C[!H]*", "CH[!A]*", "CHA[!N]*", "CHAN[!G]*", "CHANG[!E]*", "CHANGE[!L]*", "CHANGEL[!O]*", "CHANGELO[!G]*",
  "CHANGELOG[!.]*", "CHANGELOG.[!m]*", "CHANGELOG.m[!d]*", "CHANGELOG.md?*",
  "L[!I]*", "LI[!C]*", "LIC[!E]*", "LICE[!N]*", "LICEN[!S]*", "LICENS[!E]*", "LICENSE?*",
  "R[!E]*", "RE[!A]*", "REA[!D]*", "READ[!M]*", "READM[!E]*", "README[!.]*", "README.[!m]*", "README.m[!d]*",
  "README.md?*",
  "f[!l]*", "fl[!o]*", "flo[!d]*", "flod[!l]*", "flodl[!_]*", "flodl_[!m]*", "flodl_m[!o]*", "flodl_mo[!d]*",
  "flodl_mod[!u]*", "flodl_modu[!l]*", "flodl_modul[!e]*", "flodl_module[!s]*", "flodl_modules[!/]*",
  "m[!e]*", "me[!t]*", "met[!a]*", "meta[!/]*",
  "pla[!y]*", "play[!b]*", "playb[!o]*", "playbo[!o]*", "playboo[!k]*", "playbook[!s]*", "playbooks[!/]*",
  "plu[!g]*", "plug[!i]*", "plugi[!n]*", "plugin[!s]*", "plugins?*",
  "r[!o]*", "ro[!l]*", "rol[!e]*", "role[!s]*", "roles[!/]*",
  # Or that is shorter.
  "?", "??", "???", "[!m]???", "[!mr]????", "[!mr]?????", "[CRf]??????", "playboo", "[CRfp]???????",
  "[Cf]????????", "[Cf]?????????", "[Cf]??????????", "f???????????",
  # Below: a name with a dot, unless that begins the folder's one suffix.
  "f*/*.[!p]*", "f*/*.p[!y]*", "f*/*.py?*",
  "[mpr]*/*.[!y]*", "[mpr]*/*.y[!m]*", "[mpr]*/*.ym[!l]*", "[mpr]*/*.yml?*",
  # A name without a dot may be a folder's. meta and playbooks have no folders; elsewhere, go by usual names.
  "[mp]*/*[!l]", "[mp]*/*[!.]???", "*/id_*", "*/*vault*",
]
