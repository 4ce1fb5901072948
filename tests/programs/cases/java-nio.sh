# A JVM NIO selector echo server and a blocking NIO client. The client starts a child half way.
# packages: default-jdk-headless
# shellcheck shell=bash

cat > E.java <<'END'
import java.net.*; import java.nio.*; import java.nio.channels.*; import java.util.*;
public class E { public static void main(String[] a) throws Exception {
  var at = new InetSocketAddress("127.0.0.1", 7000);
  if (a[0].equals("server")) {
    var s = Selector.open(); var l = ServerSocketChannel.open().bind(at);
    l.configureBlocking(false).register(s, SelectionKey.OP_ACCEPT);
    for (;; s.selectedKeys().clear()) { s.select(); for (var k : s.selectedKeys()) {
      if (k.isAcceptable()) { l.accept().configureBlocking(false).register(s, SelectionKey.OP_READ, ByteBuffer.allocateDirect(65536)); continue; }
      var c = (SocketChannel) k.channel(); var b = (ByteBuffer) k.attachment();
      if (c.read(b) < 0) { c.close(); continue; }
      c.write(b.flip()); b.compact();
      k.interestOps(b.position() > 0 ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
    } }
  }
  try (var c = SocketChannel.open(at)) { var r = new Random(1); var m = new byte[16384];
    for (int i = 0; i < 6000; i++) {
      if (i == 3000 && a[1].equals("1")) new ProcessBuilder("true").start().waitFor();
      r.nextBytes(m); c.write(ByteBuffer.wrap(m)); var b = ByteBuffer.allocate(m.length);
      while (b.hasRemaining()) if (c.read(b) < 0) System.exit(1);
      if (!Arrays.equals(m, b.array())) System.exit(1);
  } }
} }
END
javac E.java || fail javac
bg $WRAP java E server
port 7000; begin
$WRAP java E client 1 || fail "the echo differs"
finish $((2 * 6000 * 16384))
