import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.metastore.txn.TxnDbUtil;

/** Creates the tables that hold locks, which a metastore does not create by itself. */
public class LockTables {
  public static void main(String[] arguments) throws Exception {
    TxnDbUtil.prepDb(new HiveConf());
  }
}
