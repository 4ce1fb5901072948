import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.*;

/** Echoes one connection through a NIO selector. */
public class Echo {
    public static void main(String[] arguments) throws Exception {
        var listener = ServerSocketChannel.open().bind(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])));
        var peer = listener.accept();
        var selector = Selector.open();
        var key = peer.configureBlocking(false).register(selector, SelectionKey.OP_READ);
        var buffer = ByteBuffer.allocateDirect(65536);
        for (boolean hasEnded = false; !hasEnded || buffer.position() > 0; selector.selectedKeys().clear()) {
            selector.select();
            hasEnded |= key.isReadable() && peer.read(buffer) < 0;
            peer.write(buffer.flip());
            key.interestOps(buffer.compact().position() > 0 ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
        }
        peer.close();
    }
}
